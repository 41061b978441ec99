"""Lua scripts, which make each operation atomic. Times are Redis's own, in milliseconds.

A claim is a field of its run's hash, and is "offered", "<expiry> <token>" or "done".
A run's stop key holds a number: every attempt up to that one must stop.
"""

_NOW = "local t = redis.call('TIME'); local now = t[1] * 1000 + math.floor(t[2] / 1000)\n"
_STOPPED = "local stopped = tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[1])\n"

GENERATION = f"""{_NOW}
redis.call('SET', KEYS[1], string.format('%d %s', now, ARGV[1]), 'NX')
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

# The same token may claim twice, because the answer to its first try can be lost.
CLAIM = f"""{_NOW}{_STOPPED}
if stopped then return 0 end
local claim = redis.call('HGET', KEYS[1], ARGV[1])
if claim ~= 'offered' and not (claim and string.match(claim, ' (.*)') == ARGV[2]) then return 0 end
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

CLAIMS = f"""{_NOW}
local states = {{}}
for index, attempt in ipairs(ARGV) do
    local claim = redis.call('HGET', KEYS[1], attempt) or 'unknown'
    local expiry = tonumber(string.match(claim, '^%d+'))
    if expiry then claim = expiry > now and 'held' or 'lapsed' end
    states[index] = claim
end
return states
"""

WITHDRAW = """
if redis.call('HGET', KEYS[1], ARGV[1]) ~= 'offered' then return 0 end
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
