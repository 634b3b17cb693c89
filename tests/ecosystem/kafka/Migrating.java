import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;

/** Rolls a group to the consumer protocol and back while records arrive, and prints what it saw. */
public class Migrating {
  static final String NAME = "migrating";
  static final int PARTITIONS = 6;
  static final Map<TopicPartition, Member> owners = new ConcurrentHashMap<>();
  static final Queue<String> read = new ConcurrentLinkedQueue<>();
  static final AtomicInteger sent = new AtomicInteger();
  static String bootstrap;
  static Admin admin;
  static Producer<String, String> producer;

  public static void main(String[] args) throws Exception {
    bootstrap = args[0];
    Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error.toString()));
    Map<String, Object> servers = Map.of("bootstrap.servers", bootstrap);
    admin = Admin.create(servers);
    admin.createTopics(List.of(new NewTopic(NAME, PARTITIONS, (short) 1))).all().get();
    producer = new KafkaProducer<>(servers, new StringSerializer(), new StringSerializer());
    var sticky = CooperativeStickyAssignor.class.getName();
    Map<String, Object> eager = Map.of(), modern = Map.of("group.protocol", "consumer");
    Map<String, Object> cooperative = Map.of("partition.assignment.strategy", sticky);

    var members = new ArrayDeque<>(List.of(new Member(eager), new Member(eager)));
    settle(members);
    for (var settings : List.of(modern, modern, cooperative, cooperative)) {
      members.add(new Member(settings));
      settle(members);
      members.remove().close();
      settle(members);
    }
    while (read.size() < sent.get()) Thread.sleep(50);
    for (var member : members) member.close();
    System.out.println("doubled " + (read.size() - new HashSet<>(read).size()));
    System.out.println("missing " + (sent.get() - new HashSet<>(read).size()));
    Runtime.getRuntime().halt(0);
  }

  /** Produces until every member has its share, and prints the group's type. */
  static void settle(Collection<Member> members) throws Exception {
    int share = PARTITIONS / members.size();
    BooleanSupplier shared =
        () -> members.stream().allMatch(m -> Collections.frequency(owners.values(), m) == share);
    do {
      int number = sent.getAndIncrement();
      producer.send(new ProducerRecord<>(NAME, number % PARTITIONS, null, "" + number)).get();
      Thread.sleep(50);
    } while (!shared.getAsBoolean());
    System.out.println(admin.describeConsumerGroups(List.of(NAME)).all().get().get(NAME).type());
  }

  static void fail(String why) {
    System.out.println(why);
    Runtime.getRuntime().halt(1);
  }

  static class Member extends Thread implements ConsumerRebalanceListener {
    final Consumer<String, String> consumer;
    final boolean modern;
    volatile boolean closing;

    Member(Map<String, Object> settings) {
      var all = new HashMap<>(settings);
      all.putAll(
          Map.of("bootstrap.servers", bootstrap, "group.id", NAME, "auto.offset.reset", "earliest"));
      consumer = new KafkaConsumer<>(all, new StringDeserializer(), new StringDeserializer());
      modern = settings.containsKey("group.protocol");
      start();
    }

    public void run() {
      if (modern) consumer.subscribe(new SubscriptionPattern("migrat.*"), this);
      else consumer.subscribe(List.of(NAME), this);
      while (!closing) consumer.poll(Duration.ofMillis(200)).forEach(each -> read.add(each.value()));
      consumer.close();
    }

    void close() throws InterruptedException {
      closing = true;
      join();
    }

    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
      for (var each : partitions) if (owners.put(each, this) != null) fail(each + " has two owners");
    }

    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
      if (!partitions.isEmpty()) consumer.commitSync();
      partitions.forEach(owners::remove);
    }

    public void onPartitionsLost(Collection<TopicPartition> partitions) {
      fail("lost " + partitions);
    }
  }
}
