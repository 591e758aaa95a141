"""Row templates and chat templates."""
