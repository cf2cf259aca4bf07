# A server and two sites on one machine, with digits for images. From the repository's root:
#   docker compose -f docker/compose.demo.yaml up --build -d
#   docker compose -f docker/compose.demo.yaml exec server \
#       fedsap run clients=2 rounds=5 data.classes=0,1,2,3,4,5,6,7,8,9 --superlink federation
name: fedsap-demo

x-machine: &machine
  image: fedsap:cpu
  pull_policy: never
  command: ["sh", "/machine/start.sh"]
  init: true
  restart: unless-stopped
  depends_on:
    setup:
      condition: service_completed_successfully

services:
  setup:
    image: fedsap:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: ["python", "/opt/fedsap/docker/demo.py", "/demo"]
    volumes: ["server:/demo/server", "a:/demo/a", "b:/demo/b"]
  server:
    <<: *machine
    environment:
      FLWR_HOME: /machine/operator
    volumes: ["server:/machine"]
  a:
    <<: *machine
    volumes: ["a:/machine"]
  b:
    <<: *machine
    volumes: ["b:/machine"]

volumes:
  server:
  a:
  b:
