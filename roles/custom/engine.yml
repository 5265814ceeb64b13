# The template gives the whole command, so there is none here.
api_key: {env: API_KEY}
address_env: {host: HOST, port: PORT}
