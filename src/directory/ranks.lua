-- Returns the version of the list of ranks, that list unless the caller has it, and the expired ids.
local ranks, leases, known_version = KEYS[1], KEYS[2], ARGV[1]
local time = redis.call('TIME')
local version = redis.call('HGET', ranks, 'version') or ''
local list = version == known_version and {} or redis.call('HGETALL', ranks)
return {version, list, redis.call('ZRANGEBYSCORE', leases, '-inf', time[1] * 1000 + time[2] / 1000)}
