-- Which job goes next. Every script that changes anything ends in `commit`, so no job waits while a
-- slot that suits it is free.
--#include yielding

local AHEAD_SEEN = 32 -- jobs ahead that one call passes over, per pool
local HEADS_SEEN = 5000 -- each assignment compares the first job of every open pool; one call, this many

-- Priority first. Then jobs that are ahead (turn 0), then the tenant whose turn it is, then age.
local function goes_before(a, b)
  if a.job.spec.priority ~= b.job.spec.priority then return a.job.spec.priority > b.job.spec.priority end
  if a.turn ~= b.turn then return a.turn < b.turn end
  return a.job.state.age < b.job.state.age
end

local function next_of(pool, passed)
  if Pool.get(pool).queued == 0 then return nil end
  local ahead = Lane.first_ahead(pool, passed, AHEAD_SEEN)
  local unread, turn = Lane.first_unread(pool)
  ahead = ahead and { job = Job.get(ahead), turn = 0 }
  unread = unread and { job = Job.get(unread), turn = turn }
  return ahead and not (unread and goes_before(unread, ahead)) and ahead or unread
end

-- A free seat, or else one that another job yields. With none, also whether that is true of every
-- job behind this one. A job that is ahead may refuse a seat that they would take.
local function find_seat(job)
  local seat, waits = Placement.seat(job)
  if seat or waits then return seat end
  local yielded, outranks = Yielding.preempt(job)
  return yielded, not (yielded or outranks and job.state.ahead or Placement.has_room(job))
end

-- Returns whether it was still assigning jobs when it met the bounds of one call.
local function dispatch()
  local open, passed, heads, seen, assigned = woken.pools, {}, nil, 0, false
  for pool in pairs(open) do open[pool] = Pool.get(pool) and Pool.get(pool).queued > 0 or nil end
  for worker in pairs(woken.workers) do
    for _, pool in ipairs(call('SINTER', P .. 'backlog', P .. 'fits:' .. worker)) do open[pool] = true end
  end
  for _ = 1, STEPS do
    if not heads then
      Worker.sort()
      if not next(open) or call('EXISTS', P .. 'free:mixed', P .. 'free:decode', P .. 'preemptible') == 0 then
        return false
      end
      if seen >= HEADS_SEEN then break end
      heads = {}
      for pool in pairs(open) do heads[pool], seen = Pool.get(pool) and next_of(pool, passed) or nil, seen + 1 end
    end
    local first
    for _, head in pairs(heads) do
      if not first or goes_before(head, first) then first = head end
    end
    if not first then return false end

    local job, pool = first.job, first.job.spec.pool
    local in_time = Life.enforce(job)
    local seat, no_room
    if in_time then seat, no_room = find_seat(job) end
    if seat then
      Life.assign(job, seat)
      heads, assigned = nil, true -- a tenant's turn has passed, which may reorder any pool
    elseif no_room then
      open[pool], heads[pool] = nil, nil
    else
      if in_time and job.state.unread then -- it is waiting for something better: let the next one by
        Lane.put_ahead(job)
        Job.save(job)
      end
      passed[job.id] = true
      heads[pool] = next_of(pool, passed)
    end
  end
  return assigned
end

-- Queues a new job. With none before it and a seat free there is nothing to choose, so it goes at once.
local function enqueue(job, brief)
  Pool.count(job.spec.pool, 1, 0)
  Lane.push(job)
  local seat = Pool.get(job.spec.pool).queued == 1 and Placement.seat(job)
  if not seat then return Lane.wait(job) end
  Life.assign(job, seat, not seat.prefill and brief)
end

-- Returns whether the dispatcher left work for another call.
local function commit()
  local unfinished = dispatch()
  Worker.sort()
  Job.write()
  Lane.write()
  Pool.write(Pool.index)
  Worker.write()
  Mail.send()
  return unfinished
end
