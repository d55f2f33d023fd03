# A whole fabric on one machine, with a small model on the CPU. docs/deploy.md has the steps.
name: fabric

x-fabric: &fabric
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 75s  # longer than --grace

x-ollama: &ollama
  image: ollama/ollama:0.24.0

services:
  redis:
    image: valkey/valkey:8.1
    command: [valkey-server, /etc/fabric/redis/redis.conf]
    restart: unless-stopped
    volumes:
      - ./redis:/etc/fabric/redis:ro
      - ./secrets/users.acl:/etc/fabric/acl/users.acl:ro
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep -q NOAUTH]
      interval: 2s

  gateway:
    <<: *fabric
    command: [gateway, --host, 0.0.0.0, --grace, "60"]
    env_file: [{path: secrets/gateway.env, required: false}]
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["files:/var/lib/fabric"]
    networks: {default: {aliases: [gateway-metrics]}}
    depends_on: {redis: {condition: service_healthy}}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]
      interval: 10s

  worker:
    <<: *fabric
    command: [worker, --engine, "http://engine:11434", --capacity, "4", --grace, "60",
              --metrics-host, 0.0.0.0, --metrics-port, "9100"]
    env_file: [{path: secrets/worker.env, required: false}]
    networks: {default: {aliases: [worker-metrics]}}
    # Compose stops a service before those it depends on, so the engine outlives the drain.
    depends_on: {redis: {condition: service_healthy}, engine: {condition: service_started}}

  engine:
    <<: *ollama
    restart: unless-stopped
    environment: {OLLAMA_NUM_PARALLEL: "4", OLLAMA_MODELS: /models}
    volumes: ["models:/models"]
    healthcheck:
      test: [CMD, ollama, list]
      interval: 5s

  model:
    <<: *ollama
    command: [pull, "${MODEL:-qwen2.5:0.5b}"]
    environment: {OLLAMA_HOST: "engine:11434"}
    depends_on: {engine: {condition: service_healthy}}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/fabric/dashboards/fabric.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/fabric.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/fabric.yml:ro
      - ./grafana/dashboard.json:/etc/fabric/dashboards/fabric.json:ro

volumes:
  redis:
  files:
  models:
  prometheus:
