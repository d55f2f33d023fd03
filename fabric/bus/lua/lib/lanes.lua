-- A lane is one request stream: the jobs of one pool, priority and tenant, oldest first.
--
-- An entry holds only a job's id. It is unread while the job waits its turn, and pending to the job's
-- worker while it runs. A job that was read but is not running (it is being retried, was preempted, or
-- waits for a prefix cache) is "ahead": pending to the consumer of that name, and served before every
-- unread job of its priority.
local KEY = import 'schema'
local call, BATCH = import 'base'
local now, stamp = import 'clock'
local Ledger = import 'ledger'
local Records = import 'records'

local Lane = Records(KEY.lanes, 'unread')
local GROUP, AHEAD = 'workers', 'ahead'
local STAMP_WIDTH = 16 -- each member of a pool's `lane_order` and `ahead` is a stamp followed by an id

function Lane.id(spec)
  spec.lane = spec.lane or string.format('%s:%.0f:', spec.pool, spec.priority) .. spec.tenant
  return spec.lane
end

-- Moves the lane to this place in its pool's order. With no `turn` it leaves the order.
local function set_turn(pool, id, lane, turn)
  if lane.turn then call('ZREM', KEY.lane_order .. pool, lane.turn .. id) end
  lane.turn = turn
  if turn then call('ZADD', KEY.lane_order .. pool, -lane.priority, turn .. id) end
  Lane.put(id, lane)
end

local function count_unread(job, change)
  local id = Lane.id(job.spec)
  local lane = Lane.get(id)
  lane.unread = lane.unread + change
  Lane.put(id, lane)
  if lane.unread == 0 then set_turn(job.spec.pool, id, lane, nil) end
  return lane
end

-- Appends a new job, and returns whether that opened its lane. The caller must then assign it or call `Lane.wait`.
function Lane.push(job)
  local id, spec = Lane.id(job.spec), job.spec
  local stream, opens = KEY.lane .. id, not Lane.get(id)
  if opens then
    call('XGROUP', 'CREATE', stream, GROUP, '0', 'MKSTREAM')
    call('HSET', KEY.lanes, id, '{}') -- so that it counts toward max_lanes for the rest of this call
    local priority = string.format('%.0f', spec.priority) -- cjson would round a number to 14 digits
    Lane.put(id, { tenant = spec.tenant, priority = priority, unread = 0, read = '0-0' })
  end
  job.state.entry, job.state.age, job.state.unread = call('XADD', stream, '*', 'job', job.id), stamp(), true
  local lane = count_unread(job, 1)
  lane.weight, lane.newest = spec.weight, job.state.entry
  return opens
end

-- The stamp of the tenant's latest assignment, if it is remembered.
local function last_served(tenant)
  local served = call('ZSCORE', KEY.turns, tenant)
  return served and string.format('%016.0f', served)
end

-- Gives the job's lane a turn in its pool's order, unless it has one. A tenant keeps its place while it has
-- nothing queued. One that has none goes last, so that a stream of newcomers cannot starve the others.
function Lane.wait(job)
  local id = Lane.id(job.spec)
  if Lane.get(id).turn then return end
  set_turn(job.spec.pool, id, Lane.get(id), last_served(job.spec.tenant) or stamp())
end

-- Makes the job's entry pending to a consumer. An unread job must be the first of its lane.
local function claim(job, consumer)
  local stream, state = KEY.lane .. Lane.id(job.spec), job.state
  if state.unread then
    call('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', '1', 'STREAMS', stream, '>')
    count_unread(job, -1).read, state.unread = state.entry, nil
  else
    call('XCLAIM', stream, GROUP, consumer, '0', state.entry, 'JUSTID')
  end
end

local function leave_ahead(job)
  if not job.state.ahead then return end
  call('ZREM', KEY.ahead .. job.spec.pool, job.state.ahead .. job.id)
  job.state.ahead = nil
end

-- Suspects sort last. A worker runs few of them at once, so many at the front would hide the other jobs.
function Lane.put_ahead(job)
  local state = job.state
  claim(job, AHEAD)
  state.ahead = state.suspect and '9' .. string.sub(state.age, 2) or state.age
  call('ZADD', KEY.ahead .. job.spec.pool, -job.spec.priority, state.ahead .. job.id)
end

-- Gives the job's entry to a worker, which uses up its tenant's turn. With a weight, a turn is that many jobs.
function Lane.assign(job, worker)
  leave_ahead(job)
  claim(job, worker)
  local lane = job.spec.weight and Lane.get(Lane.id(job.spec))
  if lane and lane.weight then
    lane.turn_used = ((lane.turn_used or 0) + 1) % lane.weight
    Lane.put(Lane.id(job.spec), lane)
    if lane.turn_used > 0 and lane.unread > 0 then return end
  end
  call('ZADD', KEY.turns, stamp(), job.spec.tenant)
end

function Lane.remove(job)
  local id = Lane.id(job.spec)
  local stream = KEY.lane .. id
  leave_ahead(job)
  if job.state.unread then count_unread(job, -1) else call('XACK', stream, GROUP, job.state.entry) end
  call('XDEL', stream, job.state.entry)
  local lane = Lane.get(id)
  if (not lane or lane.unread == 0) and call('XLEN', stream) == 0 then
    call('DEL', stream)
    Lane.put(id, false)
    Ledger.set(id, nil)
  end
end

-- The ids of the first two lanes in the pool's order. Serving a tenant updates only `turns`. The tenant's
-- lanes, of which there may be many, each catch up when they reach the front.
local function front_lanes(pool)
  local front
  for _ = 1, BATCH do
    local moved = false
    front = call('ZRANGE', KEY.lane_order .. pool, 0, 1)
    for at, member in ipairs(front) do
      front[at] = string.sub(member, STAMP_WIDTH + 1)
      local lane = Lane.get(front[at])
      local served = last_served(lane.tenant)
      if served and served > lane.turn then
        set_turn(pool, front[at], lane, served)
        moved = true
      end
    end
    if #front < 2 or not moved then break end
  end
  return front[1], front[2]
end

local function started(id)
  local lane = Lane.get(id)
  return (call('XLEN', KEY.lane .. id) - lane.unread) / (lane.weight or 1)
end

-- The id of the pool's first unread job, and its tenant's turn. Of the two tenants whose turn is next,
-- the one with fewer jobs started for its weight goes first. With turns alone, one that held nearly every slot
-- would still get every other that came free.
function Lane.first_unread(pool)
  local id, second = front_lanes(pool)
  if not id then return nil end
  if second and Lane.get(second).priority == Lane.get(id).priority and started(second) < started(id) then
    id = second
  end
  local lane = Lane.get(id)
  return call('XRANGE', KEY.lane .. id, '(' .. lane.read, '+', 'COUNT', 1)[1][2][2], tonumber(lane.turn)
end

-- The id of the pool's first job ahead that is not in `skipped`, and whether it is beyond the first page.
-- To bound its work, a call sees the first page and one other. The clock picks which, so the sweeps of
-- a free worker come to every job.
function Lane.first_ahead(pool, skipped)
  local PAGE, key, first = 32, KEY.ahead .. pool, 0
  while true do
    local members = call('ZRANGE', key, first, first + PAGE - 1)
    for _, member in ipairs(members) do
      local id = string.sub(member, STAMP_WIDTH + 1)
      if not skipped[id] then return id, first > 0 end
    end
    local later_pages = first == 0 and #members == PAGE and math.ceil(call('ZCARD', key) / PAGE) - 1 or 0
    if later_pages == 0 then return nil end
    first = PAGE * (1 + now % later_pages)
  end
end

return Lane, GROUP, AHEAD, STAMP_WIDTH
