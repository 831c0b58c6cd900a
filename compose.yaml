# docker compose run --rm backtrail token create me --role admin
# docker compose up -d
services:
  backtrail:
    build: .
    command: ["serve", "--host", "0.0.0.0", "--allow-host", "backtrail"]
    environment:
      BACKTRAIL_PUBLIC_URL: ${BACKTRAIL_PUBLIC_URL:-http://127.0.0.1:4318}
      BACKTRAIL_STORE: ${BACKTRAIL_STORE:-}
    ports:
      - "127.0.0.1:4318:4318" # other hosts come through a TLS proxy: see docs/deploy.md
    volumes:
      - data:/data
      - keys:/keys # apart, so that a copy of the data opens no sealed value
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s

volumes:
  data:
  keys:
