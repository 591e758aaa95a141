"""Airflow's simple auth manager, with permissions for single DAGs: the user `only-<dag>` may see just that one."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAuthManager(SimpleAuthManager):
    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        dag_id = details.id if details else None
        if user.username.startswith("only-") and dag_id not in (None, user.username.removeprefix("only-")):
            return False
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)
