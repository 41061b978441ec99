# The three pools. They have no `replicas`, because KEDA sets that.
#
# A pod that is removed has --stop-timeout to finish its tasks, and then hands them back. Its grace period is a
# minute longer, for saving checkpoints. The liveness probe fails only if the worker has stopped rewriting its
# status file, so an outage of the broker restarts nothing.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: forecast
spec:
  selector:
    matchLabels: { app: forecast }
  template:
    metadata:
      labels: { app: forecast, role: worker }
    spec:
      terminationGracePeriodSeconds: 360
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: forecast
          image: trialfleet
          args: [worker, --pool=forecast, --concurrency=2, --stop-timeout=300, --status-file=/home/trialfleet/status]
          env:
            - name: TRIALFLEET_BROKER
              valueFrom: { secretKeyRef: { name: broker, key: url } }
          envFrom:
            - secretRef: { name: store, optional: true }
            - secretRef: { name: workers, optional: true }
          readinessProbe:
            exec: { command: [grep, -qx, ready, /home/trialfleet/status] }
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [sh, -c, 'grep -qx starting "$0" || find "$0" -mmin -2 | grep -q .', /home/trialfleet/status]
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: home, mountPath: /home/trialfleet }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: home, emptyDir: {} }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: allocate
spec:
  selector:
    matchLabels: { app: allocate }
  template:
    metadata:
      labels: { app: allocate, role: worker }
    spec:
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: allocate
          image: trialfleet
          args: [worker, --pool=allocate, --concurrency=2, --stop-timeout=60, --status-file=/home/trialfleet/status]
          env:
            - name: TRIALFLEET_BROKER
              valueFrom: { secretKeyRef: { name: broker, key: url } }
          envFrom:
            - secretRef: { name: store, optional: true }
            - secretRef: { name: workers, optional: true }
          readinessProbe:
            exec: { command: [grep, -qx, ready, /home/trialfleet/status] }
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [sh, -c, 'grep -qx starting "$0" || find "$0" -mmin -2 | grep -q .', /home/trialfleet/status]
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            requests: { cpu: 250m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: home, mountPath: /home/trialfleet }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: home, emptyDir: {} }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: evaluate
spec:
  selector:
    matchLabels: { app: evaluate }
  template:
    metadata:
      labels: { app: evaluate, role: worker }
    spec:
      terminationGracePeriodSeconds: 3660
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: evaluate
          image: trialfleet
          args: [worker, --pool=evaluate, --concurrency=1, --stop-timeout=3600, --status-file=/home/trialfleet/status]
          env:
            - name: TRIALFLEET_BROKER
              valueFrom: { secretKeyRef: { name: broker, key: url } }
          envFrom:
            - secretRef: { name: store, optional: true }
            - secretRef: { name: workers, optional: true }
          readinessProbe:
            exec: { command: [grep, -qx, ready, /home/trialfleet/status] }
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [sh, -c, 'grep -qx starting "$0" || find "$0" -mmin -2 | grep -q .', /home/trialfleet/status]
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: home, mountPath: /home/trialfleet }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: home, emptyDir: {} }
