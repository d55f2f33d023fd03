-- Counts the tokens of jobs that end: by day for reports, and by tenant and key for budgets.
-- A call sums its jobs first, so that many cost hardly more than one.
local CONST, KEY = import 'schema'
local call = import 'base'
local first_of_month = import 'calendar'
local now = import 'clock'

local Usage = {}
local DAY = 86400000
local today = math.floor(now / DAY)
local MONTH, TODAY, SLOT, MINUTE = 1, 2, 3, 4 -- places in SPENDING. The minute's slots are the rest
local rows -- by id: the five numbers of USAGE_COUNTS, and whose they are

function Usage.add(spec, input, cached, output, estimated)
  local id = cmsgpack.pack({ spec.tenant, spec.key or '', spec.model })
  rows = rows or {}
  local row = rows[id] or { 0, 0, 0, 0, 0, tenant = spec.tenant, key = spec.key }
  row.budgeted = row.budgeted or spec.key or spec.tenant_budget
  rows[id], row[1], row[2], row[3], row[4] = row, row[1] + 1, row[2] + input, row[3] + cached, row[4] + output
  if estimated then row[5] = row[5] + 1 end
end

-- What an owner has spent as of now, as the numbers of SPENDING. Also the hash that holds it, and whether it did.
function Usage.spending(owner)
  local key, slot = KEY.spending .. string.format('%d', first_of_month(today)), math.floor(now / CONST.SPENDING_SLOT)
  local stored = call('HGET', key, owner)
  local spent = { 0, 0, slot, 0, 0, 0, 0, 0, 0 }
  if not stored then return spent, key, false end
  local old = { struct.unpack(CONST.SPENDING, stored) }
  local passed = math.max(slot - old[SLOT], 0)
  spent[MONTH], spent[TODAY] = old[MONTH], old[SLOT] * CONST.SPENDING_SLOT >= today * DAY and old[TODAY] or 0
  for i = MINUTE + passed, #spent do spent[i] = old[i - passed] end
  return spent, key, true
end

-- Once the hash is full, it takes only owners that are `budgeted`: keys, their tenants, and tenants with a budget.
local function spend(owner, tokens, budgeted)
  local spent, key, known = Usage.spending(owner)
  if not (known or budgeted) and call('HLEN', key) >= CONST.MAX_SPENDERS then return end
  spent[MONTH], spent[TODAY], spent[MINUTE] = spent[MONTH] + tokens, spent[TODAY] + tokens, spent[MINUTE] + tokens
  call('HSET', key, owner, struct.pack(CONST.SPENDING, unpack(spent)))
  if not known then call('PEXPIREAT', key, (first_of_month(today) + 32) * DAY) end
end

function Usage.write()
  if not rows then return end
  local key = KEY.usage .. string.format('%d', today)
  for id, row in pairs(rows) do
    local stored = call('HGET', key, id)
    local _, input, _, output = unpack(row)
    local tokens = input + output
    if not stored and call('HLEN', key) >= CONST.MAX_USAGE_ROWS then
      id = cmsgpack.pack({ CONST.OTHERS, CONST.OTHERS, CONST.OTHERS })
      stored = call('HGET', key, id)
    end
    if stored then
      local old = { struct.unpack(CONST.USAGE_COUNTS, stored) }
      for i = 1, #row do row[i] = row[i] + old[i] end
    end
    call('HSET', key, id, struct.pack(CONST.USAGE_COUNTS, unpack(row)))
    if not stored then call('PEXPIREAT', key, (today + CONST.USAGE_DAYS) * DAY) end
    if tokens > 0 then
      spend('tenant:' .. row.tenant, tokens, row.budgeted)
      if row.key then spend('key:' .. row.key, tokens, true) end
    end
  end
end

return Usage
