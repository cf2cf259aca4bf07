# Laid over compose.yaml at a site without a GPU.
services:
  site:
    image: fedsap:cpu
    deploy: !reset {}
