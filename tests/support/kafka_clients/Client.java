import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.*;

/** Apache Kafka's Java clients with their defaults. __init__.py describes the commands. */
public class Client {
  static String bootstrap;
  static Producer<String, String> producer;
  static Admin admin;
  static final Map<String, Consumer<String, String>> consumers = new ConcurrentHashMap<>();

  public static void main(String[] args) throws Exception {
    bootstrap = args[0];
    var input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      var words = List.of(line.split("\t"));
      new Thread(() -> System.out.println(words.get(0) + "\t" + answer(words))).start();
    }
    Runtime.getRuntime().halt(0);
  }

  static String answer(List<String> words) {
    try {
      var fields = new StringBuilder("ok");
      run(words.get(1), words.subList(2, words.size())).forEach(each -> fields.append("\t" + each));
      return fields.toString();
    } catch (Throwable error) {
      return "error\t" + error.toString().replace('\n', ' ');
    }
  }

  static List<?> run(String command, List<String> args) throws Exception {
    var name = args.get(0);
    switch (command) {
      case "produce":
        var sent = new ArrayList<Future<RecordMetadata>>();
        for (var value : args.subList(1, args.size()))
          sent.add(producer().send(new ProducerRecord<>(name, value, value)));
        for (var each : sent) each.get();
        return List.of();
      case "consume":
        var consumer = consumer(name);
        if (consumer.subscription().isEmpty()) consumer.subscribe(List.of(args.get(1)));
        var values = new ArrayList<String>();
        while (values.size() < Integer.parseInt(args.get(2)))
          consumer.poll(Duration.ofMillis(200)).forEach(record -> values.add(record.value()));
        return values;
      case "commit":
        consumer(name).commitSync();
        return List.of();
      case "delete-records": // TOPIC OFFSET
        var before = RecordsToDelete.beforeOffset(Long.parseLong(args.get(1)));
        admin().deleteRecords(Map.of(first(name), before)).all().get();
        return List.of();
      case "administer": // TOPIC GROUP
        administer(name, args.get(1));
        return List.of();
      default:
        throw new IllegalArgumentException("no command " + command);
    }
  }

  /** One call of each kind, on a new topic and on the offsets of a new group. */
  static void administer(String topic, String group) throws Exception {
    var partition = first(topic);
    var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
    var edit = new AlterConfigOp(new ConfigEntry("retention.ms", "9000000"), AlterConfigOp.OpType.SET);
    admin().createTopics(List.of(new NewTopic(topic, 1, (short) 1))).all().get();
    admin().createPartitions(Map.of(topic, NewPartitions.increaseTo(2))).all().get();
    admin().incrementalAlterConfigs(Map.of(resource, List.of(edit))).all().get();
    admin().describeConfigs(List.of(resource)).all().get();
    admin().describeTopics(List.of(topic)).allTopicNames().get();
    admin().listOffsets(Map.of(partition, OffsetSpec.latest())).all().get();
    admin().describeProducers(List.of(partition)).all().get();
    admin().deleteRecords(Map.of(partition, RecordsToDelete.beforeOffset(0))).all().get();
    for (var dir : admin().describeLogDirs(List.of(0)).allDescriptions().get().get(0).values())
      if (dir.error() != null) throw dir.error();
    admin().alterConsumerGroupOffsets(group, Map.of(partition, new OffsetAndMetadata(0))).all().get();
    admin().listConsumerGroupOffsets(group).all().get();
    admin().listConsumerGroups().all().get();
    admin().describeConsumerGroups(List.of(group)).all().get();
    admin().deleteConsumerGroupOffsets(group, Set.of(partition)).all().get();
    admin().deleteConsumerGroups(List.of(group)).all().get();
    admin().deleteTopics(List.of(topic)).all().get();
  }

  static TopicPartition first(String topic) {
    return new TopicPartition(topic, 0);
  }

  static synchronized Producer<String, String> producer() {
    if (producer == null)
      producer =
          new KafkaProducer<>(
              Map.of("bootstrap.servers", bootstrap), new StringSerializer(), new StringSerializer());
    return producer;
  }

  static synchronized Admin admin() {
    if (admin == null) admin = Admin.create(Map.of("bootstrap.servers", bootstrap));
    return admin;
  }

  static Consumer<String, String> consumer(String group) {
    Map<String, Object> settings =
        Map.of("bootstrap.servers", bootstrap, "group.id", group, "auto.offset.reset", "earliest");
    return consumers.computeIfAbsent(
        group,
        absent -> new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer()));
  }
}
