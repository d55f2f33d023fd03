-- What jobs and lanes are charged, and how much of a shard one tenant may hold. See docs/limits.md.
--
-- A tenant's share is a dynamic threshold, as in a switch's shared buffer: it may hold a multiple of
-- what is still free. Alone it gets most of the shard, and it always leaves some for the next tenant.
local KEY = import 'schema'
local call, SHARD = import 'base'
local now = import 'clock'
local Lane = import 'lanes'
local Ledger = import 'ledger'
local CHARGE_STEP = import 'output'
local Pool = import 'pools'
local setting = import 'settings'

local Quotas = {}
local SHARE = 4 -- times what is free, which is 80% for a tenant that is alone

-- The bytes that the shard's jobs may hold. By default that is what they hold now, plus what is left of
-- 90% of maxmemory. This allows for other data in Redis, and for the error in our estimates.
local function capacity()
  local MEASURE_EVERY, MINIMUM, WITHOUT_MAXMEMORY = 100, 16 * 2 ^ 20, 8 * 2 ^ 30
  if setting('max_bytes') > 0 then return setting('max_bytes') end
  local last = call('HMGET', SHARD, 'capacity', 'measured')
  local bytes = math.abs(now - (tonumber(last[2]) or 0)) < MEASURE_EVERY and tonumber(last[1])
  if bytes then return bytes end
  local info = redis.pcall('INFO', 'memory')
  local function figure(name)
    return type(info) == 'string' and tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0
  end
  local left = math.floor(0.9 * figure('maxmemory')) - figure('used_memory') + figure('mem_not_counted_for_evict')
  bytes = figure('maxmemory') > 0 and math.max(Ledger.held('total', 'bytes') + left, MINIMUM) or WITHOUT_MAXMEMORY
  call('HSET', SHARD, 'capacity', bytes, 'measured', now)
  return bytes
end

-- Whether a job is too small and short-lived to be worth charging once it runs. The workers' slots
-- bound what such jobs hold, and most interactive calls are of this kind.
local function negligible(spec, output)
  return spec.keep == 0 and not (spec.quota_bytes or spec.tenant_jobs or spec.tenant_bytes)
    and spec.body_size + output < CHARGE_STEP
end

-- An estimate of a job's records. Its pool's id is repeated in the keys and indexes of its lane.
local function overhead(spec)
  local bytes = 2048 + 8 * #spec.pool + #(spec.content_type or '') + #spec.pool * #(spec.fallback_pools or '')
  for name, value in pairs(spec.headers or {}) do bytes = bytes + #name + #value end
  return bytes
end

-- Brings a job's charge up to date. Returns whether it changed.
function Quotas.charge(job)
  local EMPTY_STREAM = 4096
  local spec, state = job.spec, job.state
  if state.phase ~= 'queued' and negligible(spec, job.size) then return state.ended and Ledger.set(job.id, nil) end
  if job.expires == 0 then return Ledger.set(job.id, nil) end
  local body = state.ended and call('STRLEN', KEY.body .. job.id) or spec.body_size
  return Ledger.set(job.id, {
    tenant = spec.tenant, quota = spec.quota_bytes and spec.quota, jobs = state.ended and 0 or 1,
    bytes = overhead(spec) + body + (job.size > 0 and job.size + EMPTY_STREAM or 0),
  })
end

-- Charges a job that has ended, and lists it in `kept` so that the charge is removed when it expires.
function Quotas.keep(job)
  Quotas.charge(job)
  if job.expires > 0 and not negligible(job.spec, job.size) then call('ZADD', KEY.kept, job.expires, job.id) end
end

-- A lane with a long id counts as several, since every look at the fleet reads all the ids.
-- A shard's first few lanes are not charged: on a quiet shard each job makes and deletes a lane.
function Quotas.charge_lane(id, tenant)
  return call('HLEN', KEY.lanes) > setting('max_lanes') / 100
    and Ledger.set(id, { tenant = tenant, lanes = math.ceil(#id / 256) })
end

local function lane_refusal(spec)
  local lane = Lane.get(Lane.id(spec))
  if lane then return lane.unread >= setting('max_queued') and 'lane_full' end
  local lanes, held = call('HLEN', KEY.lanes), Ledger.held('lanes', spec.tenant)
  if lanes >= setting('max_lanes') then return 'too_many_lanes' end
  return held > SHARE * (setting('max_lanes') - math.max(lanes, held) - 1) and 'tenant_lanes'
end

local function job_refusal(spec)
  local pool = Pool.get(spec.pool)
  if pool and pool.queued == 0 and negligible(spec, 0) then return nil end -- it runs now, or next
  local free_jobs = setting('max_jobs') - call('ZCARD', KEY.due) - 1
  if free_jobs < 0 then return 'shard_jobs' end
  if Ledger.held('jobs', spec.tenant) > SHARE * free_jobs then return 'tenant_jobs' end
  if spec.tenant_jobs and Ledger.held('jobs', spec.tenant) >= spec.tenant_jobs then return 'tenant_max_jobs' end
  local bytes = overhead(spec) + spec.body_size
  if spec.tenant_bytes then
    if bytes > spec.tenant_bytes then return 'too_large_for_tenant' end
    if Ledger.held('bytes', spec.tenant) + bytes > spec.tenant_bytes then return 'tenant_max_bytes' end
  end
  if spec.quota_bytes then
    if bytes > spec.quota_bytes then return 'too_large_for_quota' end
    if Ledger.held('quota', spec.quota) + bytes > spec.quota_bytes then return 'quota_bytes' end
  end
  if setting('max_bytes') > 0 and bytes > setting('max_bytes') then return 'too_large_for_shard' end
  local free_bytes = capacity() - Ledger.held('total', 'bytes') - bytes
  if free_bytes < 0 then return 'shard_bytes' end
  return Ledger.held('bytes', spec.tenant) > SHARE * free_bytes and 'tenant_bytes'
end

-- The `Admission` that refuses a new job with this spec, or a false value if there is room for it.
function Quotas.refusal(spec)
  if spec.quota and (tonumber(call('HGET', KEY.quotas, spec.quota)) or 0) >= spec.quota_limit then
    return 'over_quota'
  end
  return lane_refusal(spec) or job_refusal(spec)
end

-- The bound that a running job's output has passed, in words for its caller, or nil. These bounds are
-- above those for new jobs, so that a tenant with a full queue can still finish what it has started.
-- The tenant that holds the most loses its answers first, and the others only as a last resort.
function Quotas.overrun(spec)
  local OVERDRAFT = 0.25
  if spec.quota_bytes and Ledger.held('quota', spec.quota) > 2 * spec.quota_bytes then
    return string.format("this key's jobs hold over twice its limit of %.0f bytes (--max-bytes)", spec.quota_bytes)
  end
  if spec.tenant_bytes and Ledger.held('bytes', spec.tenant) > 2 * spec.tenant_bytes then
    return string.format("this tenant's jobs hold over twice its limit of %.0f bytes (--max-bytes)", spec.tenant_bytes)
  end
  local limit = capacity()
  local free = limit - Ledger.held('total', 'bytes')
  local holds_most = Ledger.held('bytes', spec.tenant) > 4 * SHARE * free
    and call('ZRANGE', KEY.held .. 'bytes', -1, -1)[1] == spec.tenant
  if holds_most or free < -OVERDRAFT * limit then
    return (holds_most and "this tenant's jobs hold more than its share" or 'jobs hold all')
      .. " of Redis's memory (maxmemory, or `fabric configure --max-bytes`)"
  end
end

return Quotas
