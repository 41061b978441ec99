# Two coordinators share the runs, and each takes over from the other. Either one's metrics cover the fleet.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 2
  selector:
    matchLabels: { app: coordinator }
  template:
    metadata:
      labels: { app: coordinator }
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: coordinator
          image: trialfleet
          args: [coordinator, --metrics-host=0.0.0.0, --metrics-port=9090]
          env:
            - name: TRIALFLEET_BROKER
              valueFrom: { secretKeyRef: { name: broker, key: url } }
            - name: TRIALFLEET_LEDGER
              valueFrom: { secretKeyRef: { name: ledger, key: url } }
          envFrom:
            - secretRef: { name: store, optional: true }
          ports:
            - { name: metrics, containerPort: 9090 }
          startupProbe: { tcpSocket: { port: metrics }, periodSeconds: 2, failureThreshold: 900 } # it waits for its servers
          readinessProbe: { httpGet: { port: metrics, path: /metrics }, timeoutSeconds: 5 }
          livenessProbe: { tcpSocket: { port: metrics }, timeoutSeconds: 5, failureThreshold: 6 }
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
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: { app: coordinator }
  ports:
    - { name: metrics, port: 9090 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: coordinator }
