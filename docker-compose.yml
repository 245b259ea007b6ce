# The server on PostgreSQL. Put POSTGRES_PASSWORD and RANKWATCH_TOKEN in .env, then:
#   docker compose up --build
# It listens on loopback. For other nodes, also set RANKWATCH_BIND=0.0.0.0 and RANKWATCH_PUBLIC_URL.
services:
  server:
    build: .
    environment:
      RANKWATCH_DB: postgresql://rankwatch@database/rankwatch
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
      RANKWATCH_TOKEN: ${RANKWATCH_TOKEN:?set RANKWATCH_TOKEN in .env}
      RANKWATCH_PUBLIC_URL: ${RANKWATCH_PUBLIC_URL:-http://127.0.0.1:7430}
      RANKWATCH_WEBHOOK: ${RANKWATCH_WEBHOOK:-}
      RANKWATCH_WEBHOOK_SECRET: ${RANKWATCH_WEBHOOK_SECRET:-}
    ports:
      - ${RANKWATCH_BIND:-127.0.0.1}:7430:7430
    volumes:
      - state:/state
    depends_on:
      database:
        condition: service_healthy
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7430/healthz')"]
      interval: 10s
    restart: unless-stopped

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: rankwatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, rankwatch]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  database:
  state:
