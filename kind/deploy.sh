#!/usr/bin/env bash
# Installs PostgreSQL, SeaweedFS, the operator and the quickstart, and can be run again.
#   KUBE_CONTEXT  the cluster; default: the current context
#   IMAGE         the image, which the cluster must have or be able to pull; default: lakestream:dev
set -euo pipefail
cd "$(dirname "$0")/.."

[ $# -eq 0 ] || { echo "usage: [KUBE_CONTEXT=name] [IMAGE=name:tag] $0" >&2; exit 2; }
for tool in kubectl helm; do
  command -v $tool >/dev/null || { echo "$0 needs $tool on the PATH" >&2; exit 1; }
done
context=${KUBE_CONTEXT:-$(kubectl config current-context)}
image=${IMAGE:-lakestream:dev}

k() { kubectl --context "$context" --namespace lakestream "$@"; }
random() { od -An -N16 -tx1 /dev/urandom | tr -d ' \n'; }
# Takes KEY=value lines on standard input. An existing Secret stays: the stores already use it.
secret() {
  [ -n "$(k get secret "$1" --ignore-not-found -o name)" ] ||
    k create secret generic "$1" --from-env-file /dev/stdin
}
trap 'echo "That failed. What there is so far:" >&2; k get pods,lakestream >&2' ERR

echo "Installing into $context"
k apply -f - <<EOF
apiVersion: v1
kind: Namespace
metadata:
  name: lakestream
  labels: {pod-security.kubernetes.io/enforce: restricted}
EOF
password=$(random)
secret demo-db-app <<EOF
password=$password
uri=postgresql://lakestream:$password@demo-db.lakestream.svc:5432/lakestream
EOF
secret s3 <<EOF
AWS_ACCESS_KEY_ID=lakestream
AWS_SECRET_ACCESS_KEY=$(random)
EOF
k apply -f kind/stores.yaml

k apply -f deploy/namespace.yaml
helm upgrade --install lakestream-operator charts/lakestream-operator --hide-notes \
  --kube-context "$context" --namespace lakestream-system --wait --timeout 10m \
  --set-string "image.repository=${image%:*},image.tag=${image##*:}"

k rollout status statefulset/demo-db statefulset/s3 --timeout 10m
buckets=$(k exec -i s3-0 -- /usr/bin/weed shell -master 127.0.0.1:9333 <<<s3.bucket.list)
grep -qw lake <<<"$buckets" ||
  k exec -i s3-0 -- /usr/bin/weed shell -master 127.0.0.1:9333 <<<'s3.bucket.create -name lake'

k apply -f examples/quickstart
k wait --for condition=Ready --timeout 10m -f examples/quickstart
k get lakestream

cat <<EOF

Lakestream is ready. Reach Kafka (9094), Iceberg REST (8080) and S3 (8333) from here:

  kubectl --context $context -n lakestream port-forward service/demo-kafka 9094 8080 &
  kubectl --context $context -n lakestream port-forward service/s3 8333 &

Produce a record, read it back, and watch it reach the table:

  echo '{"id": 1, "customer": "ada", "total": 42.5}' | kcat -b localhost:9094 -P -t orders
  kcat -b localhost:9094 -C -t orders -e
  kubectl --context $context -n lakestream get streams --watch

docs/start/quickstart.md goes on to query the table with DuckDB.
EOF
