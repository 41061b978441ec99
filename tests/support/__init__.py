"""What several test files share: servers, studies and stand-ins for a worker."""
