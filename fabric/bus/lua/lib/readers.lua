-- A job's readers: the inboxes that its output is published to.
local KEY = import 'schema'
local call = import 'base'
local Journal = import 'journal'
local Publisher = import 'publisher'

-- Adds or removes one reader. Any others that are no longer subscribed are dropped with the change.
local function set_reader(job, inbox, reading)
  if (string.find(job.readers, inbox, 1, true) ~= nil) == reading then return end
  local readers = { reading and inbox or nil }
  for other in string.gmatch(job.readers, '%S+') do
    if other ~= inbox and Publisher.has_subscriber(KEY.inbox_channel .. other) then readers[#readers + 1] = other end
  end
  job.readers = table.concat(readers, ' ')
  call('HSET', job.key, 'readers', job.readers)
  if job.compact and job.attempt ~= '' then Journal.move_epoch(job) end
end

return set_reader
