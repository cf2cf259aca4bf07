# In the site's folder: set FEDSAP_USER and FEDSAP_DATA in .env, then `docker compose up -d`.
# For a table of images in that folder, add FEDSAP_TABLE=NAME.csv there.
# Without a GPU, add COMPOSE_FILE=compose.yaml:compose.cpu.yaml there.
services:
  site:
    image: fedsap:cuda
    command: ["sh", "/machine/start.sh", "--data", "/data/${FEDSAP_TABLE:-}"]
    user: "${FEDSAP_USER:?set it in .env to the owner of this folder, as UID:GID}"
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    volumes:
      - .:/machine  # Holds state/, and with it the site's models.
      - type: bind
        source: "${FEDSAP_DATA:?set it in .env to the images, outside this folder}"
        target: /data
        read_only: true
        bind: {create_host_path: false}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
