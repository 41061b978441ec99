#!/bin/sh
# Create the namespace, and a secret with random passwords for each part. Secrets that exist are kept, because
# the ledger's volume opens only with the password that it was made with.
set -eu
kubectl apply --filename "$(dirname "$0")/namespace.yaml"

random() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

# The values go in by standard input, which keeps them off kubectl's command line.
create() {
    name=$1
    shift
    found=$(kubectl --namespace trialfleet get secret "$name" --ignore-not-found --output name)
    [ -n "$found" ] ||
        printf '%s\n' "$@" | kubectl --namespace trialfleet create secret generic "$name" --from-env-file /dev/stdin
}

password=$(random)
create broker "password=$password" "url=redis://:$password@redis:6379/0"
password=$(random)
create ledger "password=$password" "url=postgresql://trialfleet:$password@postgres/trialfleet"
create logins "dashboard=trialfleet:$(random)" "flower=trialfleet:$(random)"
