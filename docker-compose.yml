# Perdure on one machine:  docker compose up --build --scale worker=3
# Temporal is at 127.0.0.1:7233 and its Web UI at http://127.0.0.1:8233.
# Neither asks for a password, so both are bound to loopback. PostgreSQL and Qdrant are not published at all.
# Read the ledger from inside:  docker compose exec worker perdure runs
name: perdure

x-password: &password ${POSTGRES_PASSWORD:-perdure} # goes into a URL: use letters and digits
x-probe: &probe
  interval: 5s
  timeout: 5s
  retries: 12
  start_period: 30s

services:
  worker: &worker
    build: .
    command: ["perdure", "worker", "${APP:-perdure.demo}"]
    env_file:
      - { path: .env, required: false } # all of it, so your app's own variables too
    environment: &environment
      # These name places inside this stack, so values that are meant for the host do not replace them.
      TEMPORAL_ADDRESS: temporal:7233
      PERDURE_DATABASE_URL: postgresql+psycopg://perdure:${POSTGRES_PASSWORD:-perdure}@postgres:5432/perdure
      PERDURE_QDRANT_URL: http://qdrant:6333
      PERDURE_HOME: /home/perdure/.perdure
      PERDURE_CACHE: /cache
      PERDURE_HEALTH_HOST: 0.0.0.0
      PERDURE_HEALTH_PORT: "8080"
      # The rest can also come from your shell, which wins over .env.
      PERDURE_DRAIN_SECONDS: ${PERDURE_DRAIN_SECONDS:-25}
      PERDURE_FILES_URL:
      PERDURE_QDRANT_API_KEY:
      PERDURE_QDRANT_COLLECTION:
      PERDURE_EMBEDDER:
      PERDURE_MODEL:
      PERDURE_PROTOCOL:
      PERDURE_CONTEXT_WINDOW:
      PERDURE_STREAM:
      PERDURE_MODEL_TIMEOUT_SECONDS:
      PERDURE_MODEL_RETRY_SECONDS:
      PERDURE_REQUESTS_PER_MINUTE:
      PERDURE_TOKENS_PER_MINUTE:
      PERDURE_TASK_QUEUE:
      PERDURE_ONE_QUEUE:
      PERDURE_HISTORY_EVENTS:
      PERDURE_LEASE_SECONDS:
      PERDURE_SETTLE_SECONDS:
      PERDURE_MAX_EVENT_HOPS:
      PERDURE_MAX_ACTIVITIES:
      PERDURE_TOOL_THREADS:
      PERDURE_HOOK_TIMEOUT_SECONDS:
      PERDURE_TRACE_CONTENT:
      PERDURE_PREVIEWS:
      PERDURE_ENCRYPTION_KEYS:
      PERDURE_CODEC_TOKEN:
      PERDURE_RETENTION_DAYS:
      PERDURE_LOG_LEVEL:
      PERDURE_SERVER_URL:
      PERDURE_TEMPORAL_UI_URL:
      PERDURE_AUTH_SECRET:
      PERDURE_AUTH_ISSUER:
      PERDURE_AUTH_AUDIENCE:
      PERDURE_AUTH_CLAIMS:
      PERDURE_AUTH_STAFF_TENANT:
      PERDURE_AUTH_CLIENT_ID:
      PERDURE_AUTH_CLIENT_SECRET:
      PERDURE_AUTH_ORGANIZATION:
      PERDURE_AUTH_SCOPES:
      PERDURE_CORS_ORIGINS:
      PERDURE_STARTS_PER_MINUTE:
      PERDURE_STREAMS_PER_CALLER:
      TEMPORAL_NAMESPACE:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      OPENAI_ORG_ID:
      OPENAI_PROJECT_ID:
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      HF_TOKEN:
      HF_ENDPOINT:
      LANGFUSE_PUBLIC_KEY:
      LANGFUSE_SECRET_KEY:
      LANGFUSE_BASE_URL:
      LANGFUSE_HOST:
      LANGFUSE_TRACING_ENABLED:
      LANGFUSE_TRACING_ENVIRONMENT:
      LANGFUSE_RELEASE:
      LANGFUSE_SAMPLE_RATE:
      OTEL_SDK_DISABLED:
      OTEL_SERVICE_NAME:
      OTEL_RESOURCE_ATTRIBUTES:
      OTEL_TRACES_EXPORTER:
      OTEL_TRACES_SAMPLER:
      OTEL_TRACES_SAMPLER_ARG:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_EXPORTER_OTLP_PROTOCOL:
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
      OTEL_EXPORTER_OTLP_TRACES_HEADERS:
      OTEL_EXPORTER_OTLP_TRACES_PROTOCOL:
    volumes:
      - downloads:/cache
      - ${APP_DIR:-./examples}:/app/apps:ro # APP_DIR=~/shop APP=apps/desk.py serves ~/shop/desk.py
    init: true
    restart: unless-stopped
    stop_grace_period: ${PERDURE_DRAIN_SECONDS:-25}s15s # the time to drain, and 15 s more
    healthcheck:
      <<: *probe
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
      start_period: 15m # the default model is fetched and converted on first use
    depends_on:
      postgres: { condition: service_healthy }
      qdrant: { condition: service_healthy }
      temporal: { condition: service_healthy }
      temporal-namespace: { condition: service_completed_successfully }

  # The HTTP API and the inbox. Put PERDURE_AUTH_SECRET or an issuer in .env, and add `--profile server`.
  server:
    <<: *worker
    profiles: [server]
    command: ["perdure", "serve", "${APP:-perdure.demo}", "--host", "0.0.0.0"]
    environment:
      <<: *environment
      PERDURE_TEMPORAL_UI_URL: ${PERDURE_TEMPORAL_UI_URL:-http://127.0.0.1:8233}
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 10s
    healthcheck:
      <<: *probe
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]

  # With encryption on, add `--profile codec`, and give the Web UI http://127.0.0.1:8081/TOKEN as its codec server.
  codec:
    profiles: [codec]
    build: .
    command: ["perdure", "codec", "--host", "0.0.0.0"]
    environment:
      PERDURE_ENCRYPTION_KEYS:
      PERDURE_CODEC_TOKEN:
    ports: ["127.0.0.1:8081:8081"]
    init: true
    restart: unless-stopped
    healthcheck:
      <<: *probe
      test: ["CMD", "python", "-c", "import socket; socket.create_connection(('127.0.0.1', 8081))"]

  postgres:
    image: postgres:18.7-alpine
    command: ["postgres", "-c", "max_connections=300"] # Temporal's pools and every worker's
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: *password
      POSTGRES_DB: perdure
    volumes: ["postgres:/var/lib/postgresql"]
    restart: unless-stopped
    healthcheck:
      <<: *probe
      # Over TCP, because the temporary server of a first start answers on the socket.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "perdure"]

  qdrant:
    image: qdrant/qdrant:v1.21.0
    volumes: ["qdrant:/qdrant/storage"]
    restart: unless-stopped
    healthcheck:
      <<: *probe
      test: ["CMD", "bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/6333"] # the image has neither curl nor wget

  temporal-schema:
    image: temporalio/admin-tools:${TEMPORAL_VERSION:-1.33.0}
    environment:
      SQL_PASSWORD: *password
    entrypoint: ["/bin/sh", "-euc"]
    command:
      - |
        sql="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u perdure --db"
        migrate() {
          $$sql "$$1" create
          $$sql "$$1" setup-schema -v 0.0
          $$sql "$$1" update-schema -d "/etc/temporal/schema/postgresql/v12/$$2/versioned"
        }
        migrate temporal temporal
        migrate temporal_visibility visibility
    depends_on:
      postgres: { condition: service_healthy }

  temporal:
    image: temporalio/server:${TEMPORAL_VERSION:-1.33.0}
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: perdure
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/config/dynamicconfig/perdure.yaml
    configs:
      - source: temporal
        target: /etc/temporal/config/dynamicconfig/perdure.yaml
    ports: ["127.0.0.1:7233:7233"]
    restart: unless-stopped
    healthcheck:
      <<: *probe
      test: ["CMD", "nc", "-z", "127.0.0.1", "7233"]
    depends_on:
      temporal-schema: { condition: service_completed_successfully }

  temporal-namespace:
    image: temporalio/admin-tools:${TEMPORAL_VERSION:-1.33.0}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: ${TEMPORAL_NAMESPACE:-default}
    entrypoint: ["/bin/sh", "-euc"]
    command:
      - |
        for attempt in $$(seq 60); do
          temporal operator namespace describe --namespace "$$TEMPORAL_NAMESPACE" && exit
          temporal operator namespace create --namespace "$$TEMPORAL_NAMESPACE" --retention 720h || sleep 2
        done
        exit 1
    depends_on:
      temporal: { condition: service_healthy }

  temporal-ui:
    image: temporalio/ui:2.58.1
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ["127.0.0.1:8233:8080"]
    restart: unless-stopped
    healthcheck:
      <<: *probe
      test: ["CMD", "nc", "-z", "127.0.0.1", "8080"]
    depends_on:
      temporal: { condition: service_healthy }

configs:
  temporal:
    # At its defaults the server idles for about 150 ms in each step of an agent.
    content: |
      history.transferProcessorMaxPollRPS: [{ value: 1000 }]
      history.timerProcessorMaxPollRPS: [{ value: 1000 }]
      system.enableActivityEagerExecution: [{ value: true }]
      matching.enableFairness: [{ value: true }]

volumes:
  downloads:
  postgres:
  qdrant:
