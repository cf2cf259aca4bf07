# In the server's folder: FEDSAP_USER="$(id -u):$(id -g)" docker compose up -d
services:
  server:
    image: fedsap:cpu
    command: ["sh", "/machine/start.sh"]
    user: "${FEDSAP_USER:?set it to the owner of this folder, as UID:GID}"
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      FLWR_HOME: /machine/operator
    ports:
      - "${FEDSAP_PORT:-8443}:${FEDSAP_PORT:-8443}"  # The gateway. Control is never published.
    volumes:
      - .:/machine
