from infdeploy.cli import main

main()
