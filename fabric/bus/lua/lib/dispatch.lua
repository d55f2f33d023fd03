-- Which job goes next. Every script that changes anything ends in `commit`, so no job waits while a
-- slot that suits it is free.
--#include yielding

local AHEAD_SEEN = 32 -- jobs ahead that one call passes over, per pool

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

local function dispatch()
  local open, passed, heads = woken.pools, {}, nil
  for pool in pairs(open) do open[pool] = Pool.get(pool) and Pool.get(pool).queued > 0 or nil end
  for worker in pairs(woken.workers) do
    for _, pool in ipairs(call('SINTER', P .. 'backlog', P .. 'fits:' .. worker)) do open[pool] = true end
  end
  for _ = 1, STEPS do
    if not heads then
      Worker.sort()
      if not next(open) or call('EXISTS', P .. 'free:mixed', P .. 'free:decode', P .. 'preemptible') == 0 then return end
      heads = {}
      for pool in pairs(open) do heads[pool] = Pool.get(pool) and next_of(pool, passed) or nil end
    end
    local first
    for _, head in pairs(heads) do
      if not first or goes_before(head, first) then first = head end
    end
    if not first then return end

    local job, pool = first.job, first.job.spec.pool
    local in_time = Life.enforce(job)
    local seat = in_time and Placement.seat(job)
    local no_room = in_time and not seat and not Placement.has_room(job)
    if no_room then seat = Yielding.preempt(job) end
    if seat then
      Life.assign(job, seat)
      Warmth.note(job, seat.worker)
      heads = nil -- a tenant's turn has passed, which may reorder any pool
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
end

-- Queues a new job. With none before it and a seat free there is nothing to choose, so it goes at once.
local function enqueue(job, brief)
  Pool.count(job.spec.pool, 1, 0)
  Lane.push(job)
  local seat = Pool.get(job.spec.pool).queued == 1 and Placement.seat(job)
  if not seat then return Lane.wait(job) end
  Life.assign(job, seat, not seat.prefill and brief)
  Warmth.note(job, seat.worker)
end

local function commit()
  dispatch()
  Worker.sort()
  Job.write()
  Lane.write()
  Pool.write(Pool.index)
  Worker.write()
  Mail.send()
end
