-- Keeps the ledger true. Redis expires finished jobs without telling it, release 0.1.0's scripts know
-- nothing of it, and records can be damaged. So the sweep compares some charges with the facts.
local KEY = import 'schema'
local call, BATCH = import 'base'
local now = import 'clock'
local Job = import 'jobs'
local Lane = import 'lanes'
local Ledger = import 'ledger'
local Quotas = import 'quotas'

-- Corrects the charge of a job or lane, and returns whether it was wrong. Only a lane's id starts with `[`.
local function correct(id)
  if string.sub(id, 1, 1) == '[' then
    local lane = Lane.get(id)
    if lane then return Quotas.charge_lane(id, lane.tenant) end
  else
    local ok, job = pcall(Job.get, id)
    if ok and job then return Quotas.charge(job) end
  end
  return Ledger.set(id, nil)
end

-- Checks random members of an index, and goes on for as long as it finds errors, as Redis's own expiry does.
local function sample(command, key)
  local SAMPLE = 2
  for _ = 1, BATCH / 2 / SAMPLE do
    local wrong = false
    for _, id in ipairs(call(command, key, SAMPLE)) do wrong = correct(id) or wrong end
    if not wrong then return end
  end
end

-- Returns whether more jobs have expired than it could take out of `kept`.
local function reconcile()
  local charges = redis.pcall('HLEN', KEY.charges)
  if charges == 0 or charges ~= Ledger.held('total', 'charges') then Ledger.reset() end
  local expired = call('ZRANGE', KEY.kept, '-inf', now, 'BYSCORE', 'LIMIT', 0, BATCH)
  for _, id in ipairs(expired) do
    local expiry = call('PEXPIRETIME', KEY.job .. id) -- a reader may have put it off
    if expiry > 0 then
      call('ZADD', KEY.kept, math.max(expiry, now + 1), id)
    else
      call('ZREM', KEY.kept, id)
      Ledger.set(id, nil)
    end
  end
  sample('HRANDFIELD', KEY.charges)
  sample('HRANDFIELD', KEY.lanes)
  sample('ZRANDMEMBER', KEY.due)
  sample('ZRANDMEMBER', KEY.kept)
  return #expired == BATCH
end

return reconcile
