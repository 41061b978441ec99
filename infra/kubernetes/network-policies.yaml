# Every connection is denied unless a policy below allows it. The cluster's network plug-in must enforce them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-dns-by-default
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ledger
spec:
  podSelector:
    matchLabels: { app: postgres }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{ key: app, operator: In, values: [coordinator, dashboard] }]
      ports: [{ port: 5432 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ledger-clients
spec:
  podSelector:
    matchExpressions: [{ key: app, operator: In, values: [coordinator, dashboard] }]
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: { app: postgres }
      ports: [{ port: 5432 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: broker
spec:
  podSelector:
    matchLabels: { app: redis }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: {} }]
      ports: [{ port: 6379 }]
---
# HTTPS to public addresses is for models, the artifact store and webhooks. Private addresses are left out,
# because a managed database and a cloud's metadata service have one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: broker-clients
spec:
  podSelector:
    matchExpressions: [{ key: app, operator: NotIn, values: [postgres, redis] }]
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: { app: redis }
      ports: [{ port: 6379 }]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{ port: 443 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: metrics
spec:
  podSelector:
    matchLabels: { app: coordinator }
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: keda }
      ports: [{ port: 9090 }]
