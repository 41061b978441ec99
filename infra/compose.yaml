# A fleet on one machine. `make fleet` builds the image, writes the passwords to .env and starts it.
name: trialfleet

x-podman:
  in_pod: false

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-trialfleet: &trialfleet
  <<: *confined
  image: ${FLEET_IMAGE:-localhost/trialfleet}
  init: true
  networks: [broker]

x-broker: &broker
  TRIALFLEET_BROKER: redis://:${REDIS_PASSWORD:?run make fleet}@redis:6379/0

# Credentials for an artifact store go in store.env, which workers, the coordinator and the dashboard read.
x-store: &store
  path: store.env
  required: false

# Workers are given the broker's URL and not the ledger's. Keys for models and evaluators go in workers.env.
x-worker: &worker
  <<: *trialfleet
  environment: *broker
  env_file:
    - *store
    - path: workers.env
      required: false
  stop_grace_period: 10m # a worker that is told to stop finishes its tasks first

services:
  redis:
    <<: *confined
    image: ${REDIS_IMAGE:-docker.io/library/redis:7}
    user: redis
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:?run make fleet}
    # The password goes in by standard input, which keeps it off Redis's command line.
    command:
      - sh
      - -c
      - |
        exec redis-server /etc/trialfleet/redis.conf - <<END
        requirepass $$REDIS_PASSWORD
        END
    volumes:
      - ./redis.conf:/etc/trialfleet/redis.conf:ro,z
    networks: [broker]
    ports: ["127.0.0.1:${REDIS_PORT:-16379}:6379"]

  postgres:
    <<: *confined
    image: ${POSTGRES_IMAGE:-docker.io/library/postgres:17}
    user: postgres
    environment:
      POSTGRES_USER: trialfleet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make fleet}
    volumes:
      - ledger:/var/lib/postgresql/data
    networks: [ledger]
    ports: ["127.0.0.1:${POSTGRES_PORT:-15432}:5432"]

  coordinator:
    <<: *trialfleet
    command: [coordinator]
    env_file: [*store]
    environment:
      <<: *broker
      TRIALFLEET_LEDGER: postgresql://trialfleet:${POSTGRES_PASSWORD:?run make fleet}@postgres/trialfleet
    networks: [broker, ledger]

  forecast:
    <<: *worker
    command: [worker, --pool, forecast]

  allocate:
    <<: *worker
    command: [worker, --pool, allocate, --concurrency, "2"]

  # One slot to a container, so `make scale N=8` gives eight evaluations at once.
  evaluate:
    <<: *worker
    command: [worker, --pool, evaluate, --concurrency, "1"]

  dashboard:
    <<: *trialfleet
    command: [dashboard, --address, 0.0.0.0, --port, "8484"]
    env_file: [*store]
    environment:
      <<: *broker
      TRIALFLEET_LEDGER: postgresql://trialfleet:${POSTGRES_PASSWORD:?run make fleet}@postgres/trialfleet
      TRIALFLEET_DASHBOARD_AUTH: trialfleet:${DASHBOARD_PASSWORD:?run make fleet}
    networks: [broker, ledger]
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8484}:8484"]

  flower:
    <<: *trialfleet
    command: [flower, --address, 0.0.0.0]
    environment:
      <<: *broker
      TRIALFLEET_FLOWER_AUTH: trialfleet:${FLOWER_PASSWORD:?run make fleet}
      TRIALFLEET_DASHBOARD_URL: http://127.0.0.1:${DASHBOARD_PORT:-8484}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]

# Podman routes between bridge networks unless both are isolated.
networks:
  broker:
    driver_opts: { isolate: "true" }
  ledger:
    driver_opts: { isolate: "true" }

volumes:
  ledger:
