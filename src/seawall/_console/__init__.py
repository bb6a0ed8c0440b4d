"""What on-call sees: status, causes, alerts and the dashboard."""
