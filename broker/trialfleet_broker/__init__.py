"""What coordinators and workers share: Celery queues, leases, claims, blobs and the result stream."""
