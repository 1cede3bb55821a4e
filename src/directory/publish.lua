-- Changes one rank's entries and lease. An entry's value lists its holders' ids, of 4 bytes each.
local entries, ranks, leases, verb, id = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local FIELD_BYTES, ID_BYTES, SWEPT_AT_ONCE = 16, 4, 512

local function note_new_ranks()
  redis.call('HSET', ranks, 'version', time[1] .. '.' .. time[2] .. '.' .. redis.call('HINCRBY', entries, '#changes', 1))
end

-- A rank that has left is invisible at once, and a sweep takes its id out of the entries later.
local function remove_rank(gone)
  redis.call('ZREM', leases, gone)
  redis.call('HDEL', ranks, gone)
  redis.call('HDEL', entries, '#' .. gone)
  redis.call('HSET', entries, '#unswept', 1)
  note_new_ranks()
end

-- The whole namespace expires with its last lease.
local function renew(lease)
  redis.call('ZADD', leases, now + lease, id)
  for _, name in ipairs(KEYS) do
    if redis.call('PTTL', name) < tonumber(lease) then redis.call('PEXPIRE', name, lease) end
  end
end

local function set_holders(field, holders)
  if holders == '' then redis.call('HDEL', entries, field) else redis.call('HSET', entries, field, holders) end
end

local function add(fields, own)
  local names, changes = {}, {}
  for at = 1, #fields, FIELD_BYTES do names[#names + 1] = fields:sub(at, at + FIELD_BYTES - 1) end
  if #names == 0 then return end
  for at, holders in ipairs(redis.call('HMGET', entries, unpack(names))) do
    changes[2 * at - 1], changes[2 * at] = names[at], (holders or '') .. own
  end
  redis.call('HSET', entries, unpack(changes))
end

local function remove(fields, own)
  for start = 1, #fields, FIELD_BYTES do
    local field = fields:sub(start, start + FIELD_BYTES - 1)
    local holders = redis.call('HGET', entries, field) or ''
    local at = holders:find(own, 1, true)
    while at and (at - 1) % ID_BYTES ~= 0 do at = holders:find(own, at + 1, true) end
    if at then set_holders(field, holders:sub(1, at - 1) .. holders:sub(at + ID_BYTES)) end
  end
end

-- Returns whether there is more to sweep.
local function sweep()
  local cursor = redis.call('HGET', entries, '#cursor')
  if not cursor and redis.call('HDEL', entries, '#unswept') == 0 then return false end
  local found, is_living = redis.call('HSCAN', entries, cursor or 0, 'COUNT', SWEPT_AT_ONCE), {}
  for at = 1, #found[2], 2 do
    local field, holders, kept = found[2][at], found[2][at + 1], {}
    if #field == FIELD_BYTES then
      for start = 1, #holders, ID_BYTES do
        local holder = holders:sub(start, start + ID_BYTES - 1)
        if is_living[holder] == nil then
          is_living[holder] = redis.call('HEXISTS', ranks, (struct.unpack('>I4', holder))) == 1
        end
        if is_living[holder] then kept[#kept + 1] = holder end
      end
      if #kept * ID_BYTES < #holders then set_holders(field, table.concat(kept)) end
    end
  end
  if found[1] == '0' then redis.call('HDEL', entries, '#cursor') else redis.call('HSET', entries, '#cursor', found[1]) end
  return true
end

-- The token says whose the id is, and how many of its changes the server has. It differs from the
-- rank's own after the server has lost data, or has given the id to another rank.
local token, incarnation = redis.call('HGET', entries, '#' .. id), ARGV[3]

if verb == 'join' or verb == 'leave' then
  if token and token:match('^%d+') == incarnation then remove_rank(id) end
  if verb == 'leave' then return 0 end
  id = redis.call('HINCRBY', entries, '#ids', 1)
  redis.call('HSET', entries, '#' .. id, incarnation .. ' 0')
  redis.call('HSET', ranks, id, ARGV[5])
  note_new_ranks()
  renew(ARGV[4])
  return id
end

-- A change returns -1 if the rank must join again, 1 if it should soon sweep on, and else 0.
local count, own = tonumber(ARGV[5]), struct.pack('>I4', id)
if token ~= incarnation .. ' ' .. count or redis.call('HEXISTS', ranks, id) == 0 then return -1 end
redis.call('HSET', entries, '#' .. id, incarnation .. ' ' .. (count + 1))
remove(ARGV[7], own)
add(ARGV[6], own)
if verb == 'change' then return 0 end
renew(ARGV[4])
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now)) do remove_rank(gone) end
local sweeper = redis.call('HGET', ranks, 'sweeper')
if not sweeper or redis.call('HEXISTS', ranks, sweeper) == 0 then
  sweeper = id
  redis.call('HSET', ranks, 'sweeper', id)
end
return sweeper == id and sweep() and 1 or 0
