#!/bin/sh
# Run a job, and tell a watchdog how it went. The job's host needs only curl.
#
# On the host that watches, with TIMEOUTMAP_STORE and TIMEOUTMAP_TOKEN set:
#
#     timeoutmap watchdog expect backup --cron '0 2 * * *' --tz UTC --timeout 5m --max-duration 3h
#     timeoutmap watchdog listen --port 8081 --notify "$APPRISE_URL" &
#     timeoutmap watchdog url backup
#
# In the job's crontab, with the same TIMEOUTMAP_TOKEN:
#
#     0 2 * * * nightly_job.sh http://localhost:8081 backup pg_dump -f /backups/app.sql app
#
# To keep the token off the job's host, leave it unset, and put the secret that `url` printed at the
# end of the URL, as in http://localhost:8081/SECRET. That is good for this key alone.
#
# A job that fails raises the alarm at once. One that never starts raises it at 02:05, and one that
# hangs three hours after its start.
set -u
usage="usage: nightly_job.sh URL KEY COMMAND..."
url=${1:?$usage} key=${2:?$usage}
: "${3:?$usage}"
shift 2

# The first argument is start, ping or fail, and the second is a failure's reason.
report() {
    if [ -n "${TIMEOUTMAP_TOKEN:-}" ]; then
        header="Authorization: Bearer $TIMEOUTMAP_TOKEN" path="$1/$key"
    else
        header="" path="$key/${1#ping}"
    fi
    # The token goes through a pipe, since other users can read a command's arguments.
    printf '%s\n' "$header" |
        curl --silent --show-error --fail --output /dev/null --header @- \
            --max-time 10 --retry 5 --retry-connrefused --data-raw "${2:-}" "${url%/}/$path"
}

report start  # the job runs even if this fails
if "$@"; then
    report ping
else
    status=$?
    report fail "$1 ended with status $status"
    exit "$status"
fi
