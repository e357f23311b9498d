#!/bin/sh
# Run a job, and tell a watchdog how it went. The job's host needs only curl.
#
# On the host that watches, with TIMEOUTMAP_STORE and TIMEOUTMAP_TOKEN set:
#
#     timeoutmap watchdog expect backup --cron '0 2 * * *' --tz UTC --timeout 1h --name jobs
#     timeoutmap watchdog listen --port 8081 --name jobs &
#     timeoutmap watch --name jobs --group pager --exec 'logger -- "$TIMEOUTMAP_KEY is down"'
#
# In the job's crontab, with the same TIMEOUTMAP_TOKEN:
#
#     0 2 * * * nightly_job.sh http://localhost:8081 backup pg_dump -f /backups/app.sql app
#
# A job that fails raises the alarm at once. One that hangs or never starts raises it at 03:00.
set -u
usage="usage: nightly_job.sh URL KEY COMMAND..."
url=${1:?$usage} key=${2:?$usage}
: "${3:?$usage}" "${TIMEOUTMAP_TOKEN:?must be set}"
shift 2

report() {
    # The token goes through a pipe, since other users can read a command's arguments.
    printf 'Authorization: Bearer %s\n' "$TIMEOUTMAP_TOKEN" |
        curl --silent --show-error --fail --output /dev/null --header @- \
            --max-time 10 --retry 5 --retry-connrefused --data-raw "$2" "${url%/}/$1/$key"
}

if "$@"; then
    report ping ""
else
    status=$?
    report fail "$1 ended with status $status"
    exit "$status"
fi
