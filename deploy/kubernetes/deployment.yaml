apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandboxd
spec:
  # No `replicas`: the autoscaler owns the number, and applying this again must not reset it.
  selector:
    matchLabels: &labels { app.kubernetes.io/name: sandboxd }
  strategy:
    # A replica drains only once its successor is ready.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: *labels
    spec:
      # 30 s for running steps, and the rest for saving. What is unsaved after that is lost.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      # A lost node takes its running sandboxes with it, so keep each node's share small.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *labels }
      containers:
        - name: sandboxd
          image: sandboxd
          args:
            - --config=/etc/sandboxd/sandboxd.toml
            - --store=$(STORE_URL)
            - --advertise=http://$(POD_IP):49900
            - --drain-timeout=30
            - --log-json
          ports:
            - { name: http, containerPort: 49900 }
          envFrom:
            - configMapRef: { name: sandboxd-store }
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: AWS_ACCESS_KEY_ID
              valueFrom: { secretKeyRef: { name: sandboxd-keys, key: store-key-id } }
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: { secretKeyRef: { name: sandboxd-keys, key: store-secret } }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # Patient, because a replica that is only busy would lose its sandboxes to a restart.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # Memory is requested in full, so that a crowded node evicts other pods first.
            # CPU has no limit: throttling would count against the steps' timeouts.
            requests: { cpu: 500m, memory: 4Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/sandboxd, readOnly: true }
            - { name: keys, mountPath: /run/secrets/sandboxd, readOnly: true }
            - { name: workspaces, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: sandboxd-config }
        - name: keys
          secret: { secretName: sandboxd-keys, defaultMode: 0440 }
        # No `sizeLimit`: passing it would evict the pod without time to drain.
        - name: workspaces
          emptyDir: {}
