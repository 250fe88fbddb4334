# POSTGRES_PASSWORD=... docker compose --file deploy/compose.yaml --file deploy/compose.postgres.yaml up --build
services:
  embedgauge:
    build:
      args:
        EXTRAS: postgres
    deploy:
      replicas: 2
    ports: !override
      - 127.0.0.1:8000-8001:8000
    environment:
      EMBEDGAUGE_STATE: postgresql://embedgauge@postgres:5432/embedgauge
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a password of your choice}
      # Each replica keeps its own uploads.
      EMBEDGAUGE_SPOOL: /tmp/spool
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: embedgauge
      POSTGRES_DB: embedgauge
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a password of your choice}
    healthcheck:
      # Over TCP, which is closed while the image first sets itself up.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=embedgauge]
      interval: 2s
      retries: 30
    volumes:
      - postgres:/var/lib/postgresql/data

volumes:
  postgres:
