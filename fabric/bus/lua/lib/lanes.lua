-- A lane is one request stream: the jobs of one pool, priority and tenant, oldest first.
-- An entry holds only a job's id. It is unread while the job waits its turn, and pending to the
-- job's worker while it runs. A job that was read but is not running (retried, preempted, waiting
-- for a warm worker) is ahead: pending to the consumer of that name, and before every unread job.
--
-- lanes           hash: id -> tenant, turn, unread entries, last entry read
-- lane:ID         the stream
-- order:POOL      sorted set of its lanes with unread entries, by priority and then turn
-- ahead:POOL      sorted set of its jobs that are ahead, by priority and then age
-- turns           sorted set of tenants by when they were last served
--#include base

local Lane = Records(P .. 'lanes')
local GROUP, AHEAD = 'workers', 'ahead'
local STAMP = 16 -- the width of the stamp that starts each member of `order` and `ahead`

function Lane.id(spec)
  spec.lane = spec.lane or string.format('%s:%.0f:', spec.pool, spec.priority) .. spec.tenant
  return spec.lane
end

function Lane.full(spec)
  local lane = Lane.get(Lane.id(spec))
  if lane then return lane.unread >= setting('max_queued') and 'lane_full' end
  return call('HLEN', P .. 'lanes') >= setting('max_lanes') and 'too_many_lanes'
end

local function take_turn(pool, id, lane, turn)
  if lane.turn then call('ZREM', P .. 'order:' .. pool, lane.turn .. id) end
  lane.turn = turn
  if turn then call('ZADD', P .. 'order:' .. pool, -lane.priority, turn .. id) end
  Lane.put(id, lane)
end

local function count_unread(job, change)
  local id = Lane.id(job.spec)
  local lane = Lane.get(id)
  lane.unread = lane.unread + change
  Lane.put(id, lane)
  if lane.unread == 0 then take_turn(job.spec.pool, id, lane, nil) end
  return lane
end

-- Appends a new job, which must then be given to a worker or told to `wait`.
function Lane.push(job)
  local id, spec = Lane.id(job.spec), job.spec
  local stream = P .. 'lane:' .. id
  if not Lane.get(id) then
    call('XGROUP', 'CREATE', stream, GROUP, '0', 'MKSTREAM')
    call('HSET', P .. 'lanes', id, '{}') -- counts toward the limit from now on
    local priority = string.format('%.0f', spec.priority) -- cjson would round it to 14 digits
    Lane.put(id, { tenant = spec.tenant, priority = priority, unread = 0, read = '0-0' })
  end
  job.state.entry, job.state.age, job.state.unread = call('XADD', stream, '*', 'job', job.id), stamp(), true
  count_unread(job, 1)
end

function Lane.wait(job)
  local id = Lane.id(job.spec)
  if not Lane.get(id).turn then take_turn(job.spec.pool, id, Lane.get(id), stamp()) end
end

-- Makes the job's entry pending to a consumer. An unread job must be the first of its lane.
local function hand(job, consumer)
  local stream, state = P .. 'lane:' .. Lane.id(job.spec), job.state
  if state.unread then
    call('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', '1', 'STREAMS', stream, '>')
    count_unread(job, -1).read, state.unread = state.entry, nil
  else
    call('XCLAIM', stream, GROUP, consumer, '0', state.entry, 'JUSTID')
  end
end

local function leave_ahead(job)
  if not job.state.ahead then return end
  call('ZREM', P .. 'ahead:' .. job.spec.pool, job.state.ahead .. job.id)
  job.state.ahead = nil
end

-- Suspects go last. They run one to a worker, so a crowd of them would hide the rest for long.
function Lane.put_ahead(job)
  local state = job.state
  hand(job, AHEAD)
  state.ahead = state.suspect and '9' .. string.sub(state.age, 2) or state.age
  call('ZADD', P .. 'ahead:' .. job.spec.pool, -job.spec.priority, state.ahead .. job.id)
end

function Lane.give(job, worker)
  leave_ahead(job)
  hand(job, worker)
  call('ZADD', P .. 'turns', stamp(), job.spec.tenant)
end

function Lane.remove(job)
  local id = Lane.id(job.spec)
  local stream = P .. 'lane:' .. id
  leave_ahead(job)
  if job.state.unread then count_unread(job, -1) else call('XACK', stream, GROUP, job.state.entry) end
  call('XDEL', stream, job.state.entry)
  if Lane.get(id).unread == 0 and call('XLEN', stream) == 0 then
    call('DEL', stream)
    Lane.put(id, false)
  end
end

-- The first unread job of the pool, and its tenant's turn. Serving a tenant moves only `turns`; its
-- lanes, of which there may be many, each catch up when they come to the front.
function Lane.first_unread(pool)
  local id, lane, turn
  for _ = 1, STEPS do
    local front = call('ZRANGE', P .. 'order:' .. pool, 0, 1)
    if #front == 0 then return nil end
    id = string.sub(front[1], STAMP + 1)
    lane = Lane.get(id)
    turn = math.max(tonumber(lane.turn), tonumber(call('ZSCORE', P .. 'turns', lane.tenant) or 0))
    if #front == 1 or turn == tonumber(lane.turn) then break end
    take_turn(pool, id, lane, string.format('%016.0f', turn))
  end
  return call('XRANGE', P .. 'lane:' .. id, '(' .. lane.read, '+', 'COUNT', 1)[1][2][2], turn
end

-- The first job ahead that is not among `passed`, out of the first `limit`.
function Lane.first_ahead(pool, passed, limit)
  for _, member in ipairs(call('ZRANGE', P .. 'ahead:' .. pool, 0, limit - 1)) do
    local id = string.sub(member, STAMP + 1)
    if not passed[id] then return id end
  end
end

-- A lane that never empties would keep the consumers of workers long gone. Reading makes a new one.
function Lane.tidy()
  for _, id in ipairs(call('HRANDFIELD', P .. 'lanes', 2)) do
    for _, consumer in ipairs(Lane.get(id) and call('XINFO', 'CONSUMERS', P .. 'lane:' .. id, GROUP) or {}) do
      local name, pending = consumer[2], consumer[4]
      if pending == 0 then call('XGROUP', 'DELCONSUMER', P .. 'lane:' .. id, GROUP, name) end
    end
  end
  local kept = call('EXISTS', P .. 'backlog') * setting('max_lanes')
  call('ZREMRANGEBYRANK', P .. 'turns', 0, -kept - 1)
end
