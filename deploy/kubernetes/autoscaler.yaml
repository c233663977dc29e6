apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: sandboxd
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: sandboxd }
  minReplicas: 3
  maxReplicas: 12
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 80 } }
    # Leaves room for the sandboxes of a replica that drains, which grow as they are resumed.
    - type: Resource
      resource: { name: memory, target: { type: Utilization, averageUtilization: 40 } }
  behavior:
    # Each replica that goes moves its sandboxes through the store, so shrink slowly.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 180 }
