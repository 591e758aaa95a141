# Airflow, Postgres and a simulated AWS, for trying things on one machine. It is not a production deployment.
#
#   docker compose up --build --wait
#
# Then open http://127.0.0.1:8080 and log in as admin, with the password airflow. docs/deployment.md has the rest.
name: llm-batch

x-image: &image
  build: .
  volumes:
    - ./dags:/opt/airflow/dags:ro
    - ./plugins:/opt/airflow/plugins:ro
    - ./include:/opt/airflow/include:ro
    - state:/opt/airflow/state

x-environment: &environment
  # `init` writes this file once, with random JWT and Fernet keys, and every service reads it.
  AIRFLOW_CONFIG: /opt/airflow/state/airflow.cfg
  AIRFLOW__CORE__EXECUTOR: LocalExecutor
  AIRFLOW__CORE__PARALLELISM: "4"
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /opt/airflow/state/passwords.json
  AIRFLOW__API__BASE_URL: http://127.0.0.1:${AIRFLOW_PORT:-8080}
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:airflow@postgres:5432/airflow
  AIRFLOW__LOGGING__BASE_LOG_FOLDER: /opt/airflow/state/logs
  AIRFLOW_CONN_WAREHOUSE: postgres://warehouse:warehouse@postgres:5432/warehouse
  AIRFLOW_CONN_AWS_DEFAULT: '{"conn_type": "aws", "extra": {"region_name": "us-east-1"}}'
  # Here, and not in the connection, so that a batch which names no connection is simulated too.
  AWS_ENDPOINT_URL: http://simulator:4566
  AWS_ACCESS_KEY_ID: testing
  AWS_SECRET_ACCESS_KEY: testing
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  LLM_BATCH_FOLDER: /opt/airflow/state/llm-batch
  HF_HOME: /opt/airflow/state/models

x-ready: &ready
  init: {condition: service_completed_successfully}
  simulator: {condition: service_healthy}

x-airflow: &airflow
  <<: *image
  environment: *environment
  depends_on: *ready
  restart: unless-stopped

x-patience: &patience
  interval: 20s
  timeout: 20s
  retries: 5
  start_period: 2m

services:
  postgres:
    image: postgres:16
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: airflow
    configs:
      - source: warehouse
        target: /docker-entrypoint-initdb.d/warehouse.sql
    volumes:
      - postgres:/var/lib/postgresql/data
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    healthcheck:
      <<: *patience
      # Over TCP, which the server that only runs the first scripts does not listen on.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]
      interval: 5s
    restart: unless-stopped

  simulator:
    <<: *image
    init: true
    entrypoint: [llm-batch, simulator]
    command:
      # Every address of its own container, for the other services. The host publishes it on loopback only.
      - --host=0.0.0.0
      - --port=4566
      - --state-dir=/opt/airflow/state/simulator
      - --model=google/flan-t5-base
      - --sagemaker-model=sentiment=distilbert/distilbert-base-uncased-finetuned-sst-2-english
      - --job-seconds=10
    environment:
      HF_HOME: /opt/airflow/state/models
    ports:
      - 127.0.0.1:${SIMULATOR_PORT:-4566}:4566
    healthcheck:
      <<: *patience
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:4566/_simulator/summary"]
      interval: 5s
    restart: unless-stopped

  init:
    <<: *image
    environment:
      <<: *environment
      AIRFLOW_PASSWORD: ${AIRFLOW_PASSWORD:-airflow}
    entrypoint: [bash, -ec]
    command:
      - |
        mkdir -p "$$LLM_BATCH_FOLDER"
        python -c 'import json, os; print(json.dumps({"admin": os.environ["AIRFLOW_PASSWORD"]}))' \
          > "$$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"
        airflow db migrate
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *airflow
    command: [api-server]
    ports:
      - 127.0.0.1:${AIRFLOW_PORT:-8080}:8080
    healthcheck:
      <<: *patience
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/api/v2/monitor/health"]
      interval: 5s

  scheduler:
    <<: *airflow
    command: [scheduler]
    # It runs the tasks, and they report to the API server.
    depends_on:
      <<: *ready
      api-server: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]

  dag-processor:
    <<: *airflow
    command: [dag-processor]
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]

  triggerer:
    <<: *airflow
    command: [triggerer]
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, TriggererJob, --local]

configs:
  warehouse:
    content: |
      CREATE ROLE warehouse LOGIN PASSWORD 'warehouse';
      CREATE DATABASE warehouse OWNER warehouse;

volumes:
  postgres:
  state:
