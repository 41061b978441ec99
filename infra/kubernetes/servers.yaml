# The broker and the ledger. Only the ledger has a disk, because a fleet recovers from an empty Redis.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  strategy: { type: Recreate } # two at once would split the fleet
  selector:
    matchLabels: { app: redis }
  template:
    metadata:
      labels: { app: redis }
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: docker.io/library/redis:7
          # The password goes in by standard input, which keeps it off Redis's command line.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              requirepass $REDIS_PASSWORD
              maxmemory-policy noeviction
              save ""
              tcp-keepalive 30
              END
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: broker, key: password } }
          ports:
            - { name: redis, containerPort: 6379 }
          startupProbe: { tcpSocket: { port: redis }, periodSeconds: 2, failureThreshold: 900 }
          readinessProbe: { tcpSocket: { port: redis }, timeoutSeconds: 5 }
          livenessProbe: { tcpSocket: { port: redis }, timeoutSeconds: 5, failureThreshold: 6 }
          resources:
            requests: { cpu: 250m, memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: { app: redis }
  ports:
    - { name: redis, port: 6379 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: { app: postgres }
  template:
    metadata:
      labels: { app: postgres }
    spec:
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: postgres
          image: docker.io/library/postgres:17
          env:
            - { name: POSTGRES_USER, value: trialfleet }
            - { name: PGDATA, value: /var/lib/postgresql/data/ledger }
            - name: POSTGRES_PASSWORD
              valueFrom: { secretKeyRef: { name: ledger, key: password } }
          ports:
            - { name: postgres, containerPort: 5432 }
          startupProbe: { tcpSocket: { port: postgres }, periodSeconds: 2, failureThreshold: 900 }
          readinessProbe: { exec: { command: [pg_isready, -h, 127.0.0.1, -U, trialfleet] }, timeoutSeconds: 5 }
          livenessProbe: { tcpSocket: { port: postgres }, timeoutSeconds: 5, failureThreshold: 6 }
          resources:
            requests: { cpu: 250m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: ledger, mountPath: /var/lib/postgresql/data }
            - { name: sockets, mountPath: /var/run/postgresql }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: sockets, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: ledger }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: { app: postgres }
  ports:
    - { name: postgres, port: 5432 }
