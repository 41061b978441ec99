"""The Celery worker, embedded workers, running a task, and the blob cache."""
