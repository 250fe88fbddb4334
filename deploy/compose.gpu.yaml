# docker compose --file deploy/compose.yaml --file deploy/compose.gpu.yaml up --build
# The host needs the NVIDIA Container Toolkit.
services:
  embedgauge:
    build:
      args:
        DEVICE: cuda
    image: embedgauge:cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
