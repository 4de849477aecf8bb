# docker compose up                          the model on the CPU, at http://127.0.0.1:8000/v1
# docker compose up paley-gpu                the model on an NVIDIA GPU, at http://127.0.0.1:8001/v1
# docker compose up paley-retrieval          the model, an embedder and a reranker, at http://127.0.0.1:8003/v1
# docker compose --profile monitoring up     adds Prometheus, and Grafana at http://127.0.0.1:3000
# docker compose up ray-head ray-worker      replicas on a Ray cluster, at http://127.0.0.1:8002/v1
# docker compose run --rm loadtest           a load test of the CPU server
# Settings come from the environment or .env: see .env.example.
name: paley

x-server: &server
  command: [&model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
  env_file: [{path: .env, required: false}]
  environment: &environment
    HF_TOKEN: ${HF_TOKEN:-}
    PALEY_API_KEY: ${PALEY_API_KEY:-${VLLM_API_KEY:-}}
    # In .env these two say where the server is published. Inside the container they are fixed.
    PALEY_HOST: 0.0.0.0
    PALEY_PORT: "8000"
  volumes: [models:/cache/models, kernels:/cache/kernels]
  # A few tries bring back a failed engine. Endless ones would hide a model that is refused.
  restart: on-failure:5
  init: true
  stop_grace_period: 30s # longer than --shutdown-timeout
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: {driver: local}

services:
  paley:
    <<: *server
    build: &cpu {context: ., dockerfile: docker/Dockerfile, target: cpu}
    ports: ["${PALEY_HOST:-127.0.0.1}:${PALEY_PORT:-8000}:8000"]

  paley-gpu:
    <<: *server
    profiles: [gpu]
    build: {<<: *cpu, target: cuda}
    ports: ["${PALEY_HOST:-127.0.0.1}:${GPU_PORT:-8001}:8000"]
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  paley-retrieval:
    <<: *server
    profiles: [retrieval]
    build: *cpu
    command:
      - *model
      - --also
      - embedder=${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}
      - reranker=${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2}
    ports: ["${PALEY_HOST:-127.0.0.1}:${RETRIEVAL_PORT:-8003}:8000"]

  # Ray's own ports stay on this file's network. Never publish them.
  ray-head:
    <<: *server
    profiles: [ray]
    build: &ray {<<: *cpu, args: {EXTRAS: ray}}
    init: false # so that the server is process 1, where the health check reads its flags
    entrypoint:
      - sh
      - -c
      - >-
        python -m paley_server.replicas start --head --port 6379 --num-cpus 0 --object-store-memory 268435456
        && exec paley serve "$$@"
      - sh
    command: [*model, --ray-address, auto, --replicas, "${REPLICAS:-2}"]
    environment: &ray-environment
      <<: *environment
      RAY_AUTH_MODE: ${RAY_AUTH_MODE:-disabled}
    ports: ["${PALEY_HOST:-127.0.0.1}:${RAY_PORT:-8002}:8000"]
    shm_size: 1gb

  ray-worker:
    <<: *server
    profiles: [ray]
    build: *ray
    entrypoint: [python, -m, paley_server.replicas]
    command: [start, --block, --address, "ray-head:6379", --object-store-memory, "268435456"]
    environment: *ray-environment
    healthcheck: {disable: true}
    depends_on: [ray-head]
    shm_size: 1gb

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: [./docker/prometheus.yaml:/etc/prometheus/prometheus.yml:ro, prometheus:/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who can reach the port may look, and nobody can log in, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/paley.json
    volumes:
      - ./docker/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

  loadtest:
    profiles: [loadtest]
    build: *cpu
    entrypoint: [paley, bench, "http://paley:8000"]
    command: [--sweep]
    environment:
      PALEY_API_KEY: ${PALEY_API_KEY:-${VLLM_API_KEY:-}}
    healthcheck: {disable: true}
    depends_on:
      paley: {condition: service_healthy}

volumes:
  models:
  kernels:
  prometheus:
