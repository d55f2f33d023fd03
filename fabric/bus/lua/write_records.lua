#!lua flags=allow-oom
-- Changes records of one tenant and one file store, with their indexes: all, or none if any is not as expected.
-- KEYS:   the indexes named below; then each record
-- ARGV:   the tenant; then for each record what the caller read, what it is to be, and its `IndexEntry` as JSON.
--         An empty string is no record
-- reply:  1 if the changes are there now (to a repeated call too), else 0
local call, tenant = redis.call, ARGV[1]
local files, batches, expiries, stored_bytes, purges, leases, endings, batch_tenants = unpack(KEYS)
local INDEXES, MAX_TRIMMED = 8, 100
local EXPECTED, NEW, ENTRY = -1, 0, 1 -- a record's arguments are at three times its number, plus these
local count = #KEYS - INDEXES

local function all_are(which)
  for i = 1, count do
    if (call('GET', KEYS[INDEXES + i]) or '') ~= ARGV[3 * i + which] then return false end
  end
  return true
end

local function file_under(index, score, member)
  if score then call('ZADD', index, score, member) else call('ZREM', index, member) end
end

local function charge(id, bytes)
  local change = bytes - (call('HGET', stored_bytes, id) or 0)
  if change == 0 then return end
  if bytes > 0 then call('HSET', stored_bytes, id, bytes) else call('HDEL', stored_bytes, id) end
  if call('HINCRBY', stored_bytes, 'total', change) <= 0 then call('HDEL', stored_bytes, 'total') end
end

local function index_for_tenant(entry)
  file_under(files, entry.listed_in == 'files' and 0, entry.id)
  file_under(batches, entry.listed_in == 'batches' and 0, entry.id)
  file_under(expiries, entry.counts_until, entry.id)
  charge(entry.id, entry.charge or 0)
end

local function index_for_store(entry)
  file_under(purges, entry.purge_at, entry.id)
  file_under(leases, entry.lease_until, entry.id)
  file_under(endings, entry.wind_down_at, entry.id)
end

if not all_are(EXPECTED) then return all_are(NEW) and 1 or 0 end

-- What has expired stops counting toward the tenant's limits, even if no gateway has its store any more.
for _, id in ipairs(call('ZRANGE', expiries, 0, call('TIME')[1], 'BYSCORE', 'LIMIT', 0, MAX_TRIMMED)) do
  index_for_tenant({ id = id })
end
local keep_until = 0
for i = 1, count do
  local key, record, entry = KEYS[INDEXES + i], ARGV[3 * i + NEW], cjson.decode(ARGV[3 * i + ENTRY])
  if record == '' then call('DEL', key) else call('SET', key, record, 'EXAT', entry.discard_at) end
  index_for_tenant(entry)
  index_for_store(entry)
  keep_until = math.max(keep_until, entry.discard_at or 0)
end
file_under(batch_tenants, call('ZRANGE', leases, 0, 0, 'WITHSCORES')[2], tenant)
for i = 1, INDEXES do
  if keep_until > math.max(call('EXPIRETIME', KEYS[i]), 0) then call('EXPIREAT', KEYS[i], keep_until) end
end
return 1
