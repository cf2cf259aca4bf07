# In the site's folder:
#   FEDSAP_USER="$(id -u):$(id -g)" FEDSAP_DATA=/path/to/images docker compose up -d
# Without a GPU, add before `up`: -f compose.yaml -f compose.cpu.yaml
services:
  site:
    image: fedsap:cuda
    command: ["sh", "/machine/start.sh", "--data", "/data"]
    user: "${FEDSAP_USER:?set it to the owner of this folder, as UID:GID}"
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    volumes:
      - .:/machine  # Holds state/, and with it the site's models.
      - "${FEDSAP_DATA:?set it to the folder of class folders}:/data:ro"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
