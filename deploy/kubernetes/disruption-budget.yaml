apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sandboxd
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: sandboxd }
  maxUnavailable: 1
