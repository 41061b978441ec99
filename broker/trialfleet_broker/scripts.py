"""Lua scripts, which make each operation atomic. Times are Redis's own, in milliseconds.

A claim is a field of its run's hash, and is "offered", "<expiry> <token>" or "done".
Its field "workers" says who may claim: an epoch, and then "*" or names, each followed by a line break.
A run's stop key holds a number: every attempt up to that one must stop.

A promoted replica, or a Redis restored from a snapshot, may lack the last writes, and so still offer an
attempt that has run. An offer therefore counts only on the server process on which it was made, whose id is
the field "server" of the same hash. The generation changes with that process too.
"""

_NOW = "local t = redis.call('TIME'); local now = t[1] * 1000 + math.floor(t[2] / 1000)\n"
_STOPPED = "local stopped = tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[1])\n"
# `server` is nil for a user who may not call INFO.
_SERVER = """
local info = redis.pcall('INFO', 'server')
local server = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or nil
"""
_STALE = f"{_SERVER}local stale = server and (redis.call('HGET', KEYS[1], 'server') or server) ~= server\n"

GENERATION = f"""{_NOW}{_SERVER}
if server and not string.find(redis.call('GET', KEYS[1]) or server, server, 1, true) then
    redis.call('DEL', KEYS[1])
end
redis.call('SET', KEYS[1], string.format('%d %s%s', now, ARGV[1], server or ''), 'NX')
local value = redis.call('GET', KEYS[1])
return {{value, now - tonumber(string.match(value, '^%d+'))}}
"""

HOLD = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""

RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"

OFFER = f"""{_STALE}
if stale then
    local fields = redis.call('HGETALL', KEYS[1])
    for index = 1, #fields, 2 do
        if fields[index + 1] == 'offered' then redis.call('HDEL', KEYS[1], fields[index]) end
    end
    redis.call('HDEL', KEYS[1], 'workers')
end
if server then redis.call('HSET', KEYS[1], 'server', server) end
redis.call('HSETNX', KEYS[1], 'workers', '0\\n')
for index = 2, #ARGV do redis.call('HSETNX', KEYS[1], ARGV[index], 'offered') end
redis.call('EXPIRE', KEYS[1], ARGV[1])
"""

ADMIT = """
local epoch = tonumber(string.match(redis.call('HGET', KEYS[1], 'workers') or '0', '^%d+'))
if epoch > tonumber(ARGV[1]) or (ARGV[2] == '*\\n' and epoch ~= tonumber(ARGV[1])) then return end
redis.call('HSET', KEYS[1], 'workers', ARGV[1] .. '\\n' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[3])
"""

CAP_EPOCH = """
local epoch, names = string.match(redis.call('HGET', KEYS[1], 'workers') or '0', '^(%d+)(.*)')
if tonumber(epoch) > tonumber(ARGV[1]) then redis.call('HSET', KEYS[1], 'workers', ARGV[1] .. names) end
"""

# The same token may claim twice, because the answer to its first try can be lost.
CLAIM = f"""{_NOW}{_STOPPED}{_STALE}
if stopped then return 0 end
local claim = redis.call('HGET', KEYS[1], ARGV[1])
if (stale or claim ~= 'offered') and not (claim and string.match(claim, ' (.*)') == ARGV[2]) then return 0 end
local workers = claim == 'offered' and ARGV[5] and redis.call('HGET', KEYS[1], 'workers')
local function has(name) return string.find(workers, '\\n' .. name .. '\\n', 1, true) end
if workers and not (has(ARGV[5]) or has('*')) then return -1 end
redis.call('HSET', KEYS[1], ARGV[1], string.format('%d %s', now + ARGV[3], ARGV[2]))
return 1
"""

RENEW = f"""{_NOW}{_STOPPED}
if redis.call('HGET', KEYS[1], ARGV[1]) ~= 'done' then
    redis.call('HSET', KEYS[1], ARGV[1], string.format('%d %s', now + ARGV[3], ARGV[2]))
    redis.call('EXPIRE', KEYS[1], ARGV[4])
end
return stopped and 0 or 1
"""

STOP = """
redis.call('SET', KEYS[1], math.max(redis.call('GET', KEYS[1]) or 0, ARGV[1]), 'EX', ARGV[2])
"""

CLAIMS = f"""{_NOW}{_STALE}
local states = {{}}
for index, attempt in ipairs(ARGV) do
    local claim = redis.call('HGET', KEYS[1], attempt) or 'unknown'
    if stale and claim == 'offered' then claim = 'unknown' end
    local expiry = tonumber(string.match(claim, '^%d+'))
    if expiry then claim = expiry > now and 'held' or 'lapsed' end
    states[index] = claim
end
return states
"""

WITHDRAW = f"""{_STALE}
if stale or redis.call('HGET', KEYS[1], ARGV[1]) ~= 'offered' then return 0 end
return redis.call('HDEL', KEYS[1], ARGV[1])
"""

DROP_EMPTY_STREAM = "if redis.call('XLEN', KEYS[1]) == 0 then redis.call('DEL', KEYS[1]) end"

QUEUED = """
local ids = {}
for index, message in ipairs(redis.call('LRANGE', KEYS[1], 0, -1)) do
    ids[index] = string.match(message, '"correlation_id": ?"([^"]*)"') or ''
end
return ids
"""

# Redis lets a script that has begun by deleting go on to write even above `maxmemory`. So a worker can still
# announce that Redis is full.
ANNOUNCE = f"""{_NOW}
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
"""

ANNOUNCED = f"""{_NOW}
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""
