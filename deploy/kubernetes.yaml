# Workers on Kubernetes. Temporal and PostgreSQL run elsewhere.
#
#   kubectl create secret generic perdure-settings --from-env-file=settings.env
#   kubectl apply -f deploy/kubernetes.yaml
#
# settings.env holds TEMPORAL_ADDRESS, PERDURE_DATABASE_URL, PERDURE_MODEL, the model's key and any other setting.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-worker
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: perdure-worker
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 40 # longer than PERDURE_DRAIN_SECONDS
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named perdure-health would set PERDURE_HEALTH_PORT
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: registry.example.com/shop/desk:1.0.0 # your app, in an image built on the Dockerfile's
          args: [perdure, worker, desk.py]
          envFrom:
            - secretRef: { name: perdure-settings }
          env:
            - { name: PERDURE_DRAIN_SECONDS, value: "25" }
            - { name: PERDURE_HEALTH_PORT, value: "8080" }
            # The root is read-only, and Hugging Face's client writes to HF_HOME while it downloads a model.
            - { name: PERDURE_CACHE, value: /cache }
            - { name: HF_HOME, value: /cache/huggingface }
          ports:
            - { name: health, containerPort: 8080 } # also serves /metrics
          # A local model is fetched and converted on first use, which can take 15 minutes.
          startupProbe:
            httpGet: { path: /health, port: health }
            periodSeconds: 5
            failureThreshold: 180
          # /health ignores the database, since a restart in an outage would lose the results that a worker holds.
          livenessProbe:
            httpGet: { path: /health, port: health }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: health }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: perdure-worker
