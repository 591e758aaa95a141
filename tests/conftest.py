import os

from hypothesis import HealthCheck, settings

from tests.support.machine import LOOPBACK_ONLY, TOOLS

for name in [name for name in os.environ if name.startswith(("AWS_", "AIRFLOW"))]:
    del os.environ[name]
# Importing Airflow writes to its home, which must not be the user's.
os.environ.update(LOOPBACK_ONLY, AIRFLOW_HOME=str(TOOLS / "airflow-home"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
