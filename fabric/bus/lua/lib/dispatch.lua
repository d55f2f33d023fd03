-- Which job goes next. Every script that adds a job or frees a slot ends in `commit`, which runs the
-- dispatcher, so no job waits while a slot that suits it is free.
local KEY = import 'schema'
local call, report, guard, BATCH = import 'base'
local History = import 'history'
local Job = import 'jobs'
local Lane = import 'lanes'
local Lifecycle = import 'lifecycle'
local Placement = import 'placement'
local Pool = import 'pools'
local Preemption = import 'preemption'
local Publisher = import 'publisher'
local Usage = import 'usage'
local Worker, woken, tokenizes = import 'workers'

-- A pool's head is its next job, as { job, turn }. Priority goes first, then jobs that are ahead
-- (turn 0), then the tenant whose turn it is, then age.
local function goes_before(a, b)
  if a.job.spec.priority ~= b.job.spec.priority then return a.job.spec.priority > b.job.spec.priority end
  if a.turn ~= b.turn then return a.turn < b.turn end
  return a.job.state.age < b.job.state.age
end

-- A job whose record is gone or damaged is no head. The repair that follows this call removes it.
local function head_of(pool, skipped)
  local counts = Pool.get(pool)
  if not counts then return report(nil, "a pool's record is missing") end
  if counts.queued == 0 then return nil end
  local ahead, on_later_page = Lane.first_ahead(pool, skipped)
  local unread, turn = Lane.first_unread(pool)
  ahead, unread = ahead and Job.listed(ahead), unread and Job.listed(unread)
  ahead = ahead and { job = ahead, turn = 0, on_later_page = on_later_page }
  unread = unread and { job = unread, turn = turn }
  return ahead and not (unread and goes_before(unread, ahead)) and ahead or unread
end

-- Lets the jobs behind this one in its lane go first.
local function step_aside(job)
  if not job.state.unread then return end
  Lane.put_ahead(job)
  Job.save(job)
end

-- Gives the job a free slot, or else one taken by preemption. Returns 'assigned', 'ended' (it was
-- overdue), 'skipped' (the jobs behind it may do better) or 'full' (they will not).
local function place(job)
  if not Lifecycle.enforce_deadline(job) then return 'ended' end
  local slot, waits_for_cache = Placement.find_slot(job)
  if not (slot or waits_for_cache) then
    local outranks
    slot, outranks = Preemption.preempt(job)
    -- The placement rules may deny a job that is ahead a slot that the next job could take.
    if not (slot or outranks and job.state.ahead or Placement.has_room(job)) then return 'full' end
  end
  if not slot then
    step_aside(job)
    return 'skipped'
  end
  Lifecycle.assign(job, slot)
  return 'assigned'
end

-- Returns whether it was still assigning jobs when it reached the limits of one call.
local function dispatch()
  local MAX_HEADS = 5000 -- each assignment compares the heads of all open pools
  local open, skipped, heads, compared, steps, assigned = woken.pools, {}, nil, 0, 0, false
  for pool in pairs(open) do open[pool] = Pool.get(pool) and Pool.get(pool).queued > 0 or nil end
  for worker in pairs(woken.workers) do
    for _, pool in ipairs(call('SINTER', KEY.backlog, KEY.worker_pools .. worker)) do open[pool] = true end
  end
  while steps < BATCH do
    if not heads then
      Worker.sort()
      if not next(open) then return false end
      if call('EXISTS', KEY.free .. 'mixed', KEY.free .. 'decode', KEY.preemptible_workers) == 0 then
        for pool in pairs(open) do open[pool] = tokenizes(pool) and true or nil end -- only these need no slot
        if not next(open) then return false end
      end
      if compared >= MAX_HEADS then break end
      heads = {}
      for pool in pairs(open) do heads[pool], compared = guard(nil, head_of, pool, skipped), compared + 1 end
    end
    local first
    for _, head in pairs(heads) do
      if not first or goes_before(head, first) then first = head end
    end
    if not first then return false end

    local job, pool = first.job, first.job.spec.pool
    local result = guard(job.id, place, job)
    if not result then -- an error, which must not hold up the job's lane
      guard(job.id, step_aside, job)
      result = job.state.unread and 'full' or 'skipped'
    end
    if result == 'assigned' then
      heads, assigned = nil, true -- a tenant has used its turn, which may reorder any pool
    elseif result == 'full' then
      open[pool], heads[pool] = nil, nil
    else
      skipped[job.id] = true
      heads[pool] = guard(nil, head_of, pool, skipped)
    end
    -- Skipping a later page of jobs ahead must not use up the steps that other pools need.
    if not (first.on_later_page and result == 'skipped') then steps = steps + 1 end
  end
  return assigned
end

-- Dispatches, writes back every changed record, and publishes. Returns whether the dispatcher left
-- work for another call.
local function commit()
  local unfinished = guard(nil, dispatch)
  guard(nil, Worker.sort)
  Job.write()
  Lane.write()
  Pool.write(Pool.index)
  Worker.write()
  guard(nil, Usage.write)
  guard(nil, History.write)
  Publisher.send()
  return unfinished
end

return dispatch, commit
