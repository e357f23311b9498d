"""When a job runs: schedules, cron expressions, and wall times in their zones."""
