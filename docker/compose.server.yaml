# In the server's folder: set FEDSAP_USER in .env, then `docker compose up -d`.
services:
  server:
    image: fedsap:cpu
    command: ["sh", "/machine/start.sh"]
    user: "${FEDSAP_USER:?set it in .env to the owner of this folder, as UID:GID}"
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      FLWR_HOME: /machine/work/operator
      FEDSAP_HOST_FOLDER: "${PWD:-}"  # So that operator/ serves as FLWR_HOME on the host.
    # The gateway listens on the host's port. Control stays on the host's loopback, for `ssh -L`.
    network_mode: host
    volumes:
      - .:/machine
