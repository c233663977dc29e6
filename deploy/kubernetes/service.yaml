# No session affinity: any replica serves any sandbox.
apiVersion: v1
kind: Service
metadata:
  name: sandboxd
spec:
  selector: { app.kubernetes.io/name: sandboxd }
  ports:
    - { name: http, port: 49900, targetPort: http }
