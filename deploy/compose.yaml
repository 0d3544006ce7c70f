# docker compose -f deploy/compose.yaml up -d
# docker compose -f deploy/compose.yaml exec deviced deviced token create laptop --host SERVER
services:
  deviced:
    build:
      context: ..
    command: [--listen, "0.0.0.0:7411", --metrics, "0.0.0.0:9411", --log-format, json]
    ports:
      - "7411:7411"
      - "127.0.0.1:9411:9411" # Metrics need no token.
    volumes:
      - state:/home/deviced # Its certificate, tokens, models and compiled code.
    restart: unless-stopped
    stop_grace_period: 15s

volumes:
  state:
