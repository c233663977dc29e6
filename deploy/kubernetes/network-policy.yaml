apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandboxd
spec:
  podSelector: &replicas
    matchLabels: { app.kubernetes.io/name: sandboxd }
  policyTypes: [Ingress, Egress]
  ingress:
    # Other replicas, and the namespaces of your agents, your ingress and your Prometheus.
    - from:
        - podSelector: *replicas
        - namespaceSelector:
            matchLabels: { sandboxd-client: "true" }
      ports: [{ port: http }]
  egress:
    # The store, anywhere but at a cloud's metadata address. Narrow this to yours.
    - to:
        - ipBlock: { cidr: 0.0.0.0/0, except: [169.254.0.0/16] }
      ports: [{ port: 443 }]
    - to:
        - podSelector: *replicas
      ports: [{ port: http }]
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
      ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
