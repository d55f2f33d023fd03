-- Who holds what. Each job or lane that is charged has a `Charge` in the ledger, and the `held` sets
-- have the sums. A charge is always replaced whole, so setting it twice or late does no harm.
local KEY = import 'schema'
local call = import 'base'

local Ledger = {}

-- How much of a resource an owner holds. See `held` in schema/layout.py for the resources.
function Ledger.held(resource, owner)
  return tonumber(redis.pcall('ZSCORE', KEY.held .. resource, owner)) or 0
end

-- Discards the ledger and its sums, in case they disagree. The sweep then charges everything again.
function Ledger.reset()
  local sums = KEY.held
  call('UNLINK', KEY.charges, sums .. 'total', sums .. 'bytes', sums .. 'jobs', sums .. 'lanes', sums .. 'quota')
end

local function add(resource, owner, amount)
  if amount == 0 then return end
  local sum = tonumber(call('ZINCRBY', KEY.held .. resource, amount, owner))
  if sum < 0 then error('a sum of the ledger is negative') end
  if sum == 0 then call('ZREM', KEY.held .. resource, owner) end
end

local function replace(id, new)
  local old = call('HGET', KEY.charges, id)
  if not (old or new) then return false end
  old = old and cjson.decode(old)
  local owner, before, after = new or old, old or {}, new or {}
  local bytes, jobs = (after.bytes or 0) - (before.bytes or 0), (after.jobs or 0) - (before.jobs or 0)
  if old and new and bytes == 0 and jobs == 0 then return false end
  add('total', 'charges', (new and 1 or 0) - (old and 1 or 0))
  add('total', 'bytes', bytes)
  add('bytes', owner.tenant, bytes)
  add('jobs', owner.tenant, jobs)
  add('lanes', owner.tenant, (after.lanes or 0) - (before.lanes or 0))
  if owner.quota then add('quota', owner.quota, bytes) end
  if new then call('HSET', KEY.charges, id, cjson.encode(new)) else call('HDEL', KEY.charges, id) end
  return true
end

-- Sets the charge of a job or lane, or with nil removes it. Returns whether that changed anything.
-- It raises no error, since a damaged ledger must not keep a job from ending.
function Ledger.set(id, charge)
  local ok, changed = pcall(replace, id, charge)
  if not ok then Ledger.reset() end
  return ok and changed
end

return Ledger
