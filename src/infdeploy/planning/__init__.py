"""Works out steps from what the files ask for and what the hosts have. It reads roles' files, and calls no host."""
